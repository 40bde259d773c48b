"""An event that someone should look at."""

from typing import Literal

from msgspec import Struct


class Alert(Struct, tag="alert", frozen=True):
    """`canary` is a placeholder or a decoy at a boundary that is not its own."""

    kind: Literal["canary", "refusals", "upload"]
    message: str
