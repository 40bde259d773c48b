"""Joins this run's version of a file with that of a run which saved first."""

import json
import subprocess
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandboxd.workflows.memory.branch import MAX_SECONDS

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
    with tempfile.TemporaryDirectory(prefix="sandboxd-memory-") as directory:
        for name, content in (versions := {"theirs": theirs, "old": old, "ours": ours}).items():
            # Or a last line with no end would count as changed by whoever appended to it.
            Path(directory, name).write_bytes(content + b"\n" * (content[-1:] not in b"\n"))
        command = ["git", "merge-file", "--stdout", "--union", *versions]
        return subprocess.run(command, cwd=directory, capture_output=True, timeout=MAX_SECONDS, check=True).stdout
