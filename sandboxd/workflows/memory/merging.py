"""Joins this run's version of a file with that of a run which saved first."""

import json
from collections import Counter
from contextlib import suppress
from typing import Any

from sandboxd.outputs.diffs import Matcher
from sandboxd.outputs.gates.lines import shared_start

_ABSENT = object()


def merged(path: str, old: bytes | None, ours: bytes | None, theirs: bytes | None) -> bytes | None:
    """What either added is kept. Where only one can stand, as with a number or a binary file, it is ours."""
    if theirs in (old, ours):
        return ours
    if ours is None or theirs is None:  # a change outlives a deletion
        return theirs if ours is None else ours
    if path.lower().endswith(".json"):
        with suppress(ValueError, RecursionError):
            value = _values(json.loads(old) if old else _ABSENT, json.loads(ours), json.loads(theirs))
            indent = 2 if b"\n" in ours.strip() else None
            return f"{json.dumps(value, indent=indent, ensure_ascii=False)}\n".encode()
    return ours if b"\0" in ours + theirs + (old or b"") else _lines(old or b"", ours, theirs)


def _values(old: Any, ours: Any, theirs: Any) -> Any:
    if _text(theirs) in (_text(old), _text(ours)):
        return ours
    if _text(ours) == _text(old) or ours is _ABSENT:
        return theirs
    if isinstance(ours, dict) and isinstance(theirs, dict):
        sides = (old if isinstance(old, dict) else {}, ours, theirs)
        joined = {key: _values(*(side.get(key, _ABSENT) for side in sides)) for key in theirs | ours}
        return {key: value for key, value in joined.items() if value is not _ABSENT}
    if isinstance(ours, list) and isinstance(theirs, list):
        before = old if isinstance(old, list) else []
        removed, added = _without(before, ours), _without(_without(ours, before), _without(theirs, before))
        return _without(theirs, removed) + added
    return ours


def _text(value: Any) -> str:
    """By which values compare, since Python takes true for 1."""
    return "" if value is _ABSENT else json.dumps(value, sort_keys=True)


def _without(items: list[Any], others: list[Any]) -> list[Any]:
    left, kept = Counter(map(_text, others)), []
    for item in items:
        left[text := _text(item)] -= 1
        kept += [item] * (left[text] < 0)
    return kept


def _lines(old: bytes, ours: bytes, theirs: bytes) -> bytes:
    """Not git's union merge, which repeats the old lines that lie between two nearby conflicts."""
    before = _split(old)
    (our_kept, our_added), (their_kept, their_added) = (_edits(before, _split(side)) for side in (ours, theirs))
    lines = []
    for place in range(len(before) + 1):
        first, second = their_added.get(place, []), our_added.get(place, [])
        # What both begin with, such as a heading, is given once.
        lines += first + second[shared_start(first, second) :]
        lines += [before[place]] if place in our_kept and place in their_kept else []
    return "".join(f"{line}\n" for line in lines).encode("latin-1")


def _split(content: bytes) -> list[str]:
    return content.decode("latin-1").removesuffix("\n").split("\n") if content else []


def _edits(old: list[str], new: list[str]) -> tuple[set[int], dict[int, list[str]]]:
    """The old lines that stay, and the new ones by the place where they go in."""
    kept, added = set[int](), {}
    for tag, old_start, old_end, new_start, new_end in Matcher(None, old, new).get_opcodes():
        if tag == "equal":
            kept.update(range(old_start, old_end))
        else:
            added[old_start] = new[new_start:new_end]
    return kept, added
