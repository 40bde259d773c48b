"""What a page is given, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sandboxd.console.source import Declined, Source
from sandboxd.errors import Refusal

DAYS = {1: "24 hours", 7: "7 days", 30: "30 days", 90: "90 days"}


@dataclass(frozen=True)
class Visit:
    source: Source
    id: str  # from the path
    fields: Mapping[str, str]  # of the query, or of a form

    def text(self, name: str) -> str:
        """A browser sends each line end as CRLF."""
        return self.fields.get(name, "").replace("\r\n", "\n").strip()

    def choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        if (value := self.text(name) or default or choices[0]) not in choices:
            raise Declined(f"`{name}` is one of {', '.join(choices)}", 400)
        return value

    def days(self, default: int = 7) -> int:
        return int(self.choice("days", [*map(str, DAYS)], str(default)))


class Page:
    def __init__(self, template: str, status: int = 200, /, **values: Any) -> None:
        self.template, self.status, self.values = template, status, values


@dataclass(frozen=True)
class Done:
    """After an action, so that reloading does not repeat it."""

    location: str


def status_of(refusal: Refusal) -> int:
    return refusal.status if isinstance(refusal, Declined) else 422


Handler = Callable[[Visit], Page | Done]
Route = tuple[str, str, Handler]
