"""What `apply` leaves for whoever follows its outputs."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Declined(str):
    """An item's reason, when a person rejected it. `words` are their own."""

    words: str
    by: str

    def __new__(cls, reason: str, words: str = "", by: str = "") -> "Declined":
        self = super().__new__(cls, reason)
        self.words, self.by = words, by
        return self


class Post(NamedTuple):
    """What an item made or changed."""

    url: str
    node: str  # GitHub's id, if it gave one
    is_own: bool  # the item wrote its text


@dataclass
class Trail:
    """Each by the item's number."""

    key: str
    blocked: set[int]  # rejected before `apply` began
    posts: dict[int, Post] = field(default_factory=dict)
    declined: dict[int, Declined] = field(default_factory=dict)
