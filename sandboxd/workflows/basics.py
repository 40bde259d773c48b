"""What every part of a workflow is read with."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from sandboxd.policy.model import Location

Json = dict[str, Any]
Warn = Callable[[Location, str], None]  # of a key that changes neither safety nor results, and is ignored

SHARED = "/tmp/gh-aw"  # as authors and agents know it. Each job has its own, in the runner's temporary directory


class Passage(Struct, frozen=True):
    """Of the prompt, as it was written."""

    file: str  # from the repository's root
    line: int
    text: str


def listed(value: object) -> list[Any]:
    """People write a list of one without its brackets."""
    return value if isinstance(value, list) else [] if value is None else [value]
