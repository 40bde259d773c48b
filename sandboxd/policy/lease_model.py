"""A policy's `lease`."""

from typing import Literal

from msgspec import field

from sandboxd.policy.values import Duration, Label, Strict

EXIT_SKIPPED = 75  # EX_TEMPFAIL


class Lease(Strict, frozen=True):
    """Of a caller's runs that name the same lease, one goes at a time."""

    name: Label
    if_held: Literal["wait", "skip"] = "wait"
    max_wait: Duration = field(default_factory=lambda: Duration("1h"))
