"""Removes old records. One whose run has not ended, or whose changes are waiting, always stays."""

import os
import shutil
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from sandboxd.record_files import EVENTS, RESULT
from sandboxd.records.marks import Marks
from sandboxd.records.record import UNFINISHED


class _Kept(NamedTuple):
    ended: float
    size: int
    directory: str


def sweep(top: str, most_seconds: float | None, most_bytes: int | None) -> None:
    """Over the size, the caller who has most loses their oldest, so that nobody's flood removes another's. Blocks."""
    callers = [deque(sorted(_removable(caller.path))) for caller in os.scandir(top)]
    for records in callers:
        while most_seconds is not None and records and records[0].ended < time.time() - most_seconds:
            _remove(records.popleft())
    sizes = [sum(record.size for record in records) for records in callers]
    while most_bytes is not None and sum(sizes) > most_bytes:
        largest = sizes.index(max(sizes))
        sizes[largest] -= callers[largest][0].size
        _remove(callers[largest].popleft())
    Marks(os.path.dirname(top)).give_up_if_unread()


def _removable(caller: str) -> list[_Kept]:
    found = []
    with suppress(OSError):
        for run in os.scandir(caller):
            with suppress(OSError, KeyError):
                files = {entry.name: entry for entry in os.scandir(run.path)}
                if UNFINISHED not in files and not any(entry.is_dir() for entry in files.values()):
                    size = run.stat().st_blocks + sum(entry.stat().st_blocks for entry in files.values())
                    found.append(_Kept(files[RESULT].stat().st_mtime, 512 * size, run.path))
    return found


def _remove(record: _Kept) -> None:
    with suppress(OSError):
        os.unlink(f"{record.directory}/{EVENTS}")  # first, so that what a crash leaves is still removable
    shutil.rmtree(record.directory, ignore_errors=True)
    state, _, uid, run_id = record.directory.rsplit("/", 3)
    Marks(state).add(uid, run_id)
