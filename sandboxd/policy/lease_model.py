"""A policy's `lease`."""

from typing import Literal

from msgspec import field

from sandboxd.policy.values import Duration, Label, Strict

EXIT_SKIPPED = 75  # EX_TEMPFAIL


class Lease(Strict, frozen=True):
    """Of a caller's runs that name the same lease, one goes at a time."""

    name: Label = field(default_factory=lambda: Label(""))
    if_held: Literal["wait", "skip"] = "wait"
    max_wait: Duration = field(default_factory=lambda: Duration("1h"))

    def __post_init__(self) -> None:
        if not self.name:
            raise ValueError("the lease has no name; give --lease NAME, or `name` in a policy")
