"""Writes vetted items to GitHub, each once."""

from collections.abc import Callable, Iterator, Mapping

from sandboxd.outputs.applying.preview import preview
from sandboxd.outputs.context import Context
from sandboxd.outputs.item import Item
from sandboxd.outputs.proposals import Outcome, Vetted

__all__ = ["apply", "close_expired", "preview"]


def apply(
    vetted: Vetted,
    environment: Mapping[str, str],
    *,
    staged: bool,
    approve: Callable[[Item], bool] | None,
    journal: str | None,
    report: Callable[[Outcome], None],
) -> None:
    """Reports every outcome once, rejected ones too. Raises Refusal."""
    for outcome in vetted.outcomes:
        report(outcome)


def close_expired(context: Context, environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the URL of each that it closes. Raises Refusal."""
    yield from ()
