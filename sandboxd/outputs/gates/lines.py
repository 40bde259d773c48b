"""Which lines a change adds, and how a reason names a place."""

from collections import Counter
from collections.abc import Sequence


def added_lines(old: bytes | None, new: bytes) -> dict[int, bytes]:
    """By number. A true diff is quadratic on hostile input, so this counts instead.

    Between the first and the last difference, each copy of a line that has become more frequent is added.
    """
    before, after = old.split(b"\n") if old else [], new.split(b"\n")
    head = shared_start(before, after)
    tail = shared_start(before[head:][::-1], after[head:][::-1])
    before, after = before[head : len(before) - tail], after[head : len(after) - tail]
    surplus = Counter(after) - Counter(before)
    return {number: line for number, line in enumerate(after, head + 1) if line in surplus}


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(one), len(other)))


def shown(text: str) -> str:
    """What an agent or a scanner wrote, fit for one line of a log."""
    return "".join(each if each.isprintable() else "?" for each in text[:200])
