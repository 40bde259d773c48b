"""Brings the index of runs up to date with a state directory's records, a batch at a time. It blocks."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from sandboxd.files import write_whole
from sandboxd.record_files import EVENTS
from sandboxd.records.record import UNFINISHED, read_result
from sandboxd.records.result import Result
from sandboxd.records.store import Store, count_line
from sandboxd.store import approvals, history
from sandboxd.store.database import Database
from sandboxd.store.history import Entry

BATCH = 400  # records
BATCH_BYTES = 8 << 20  # of their events
RUN_BYTES = 2 << 20
HEARTBEAT_SECONDS = 10
TIDYING_SECONDS = 3600
_EVERY_ID = "~"  # sorts after them all

Local = tuple[int, str]  # a uid and a run's id


class Progress(NamedTuple):
    unindexed: int
    has_more: bool  # to do at once
    stopping: list[Local]  # live runs that someone on another machine has asked to stop


class Indexer:
    def __init__(self, records: Store, database: Database, machine: str, owner: Callable[[int], int]) -> None:
        self._records, self._database, self._machine, self._owner = records, database, machine, owner
        self._token_file = Path(records.marks.directory, "token")
        self._tidied = Path(records.marks.directory, "tidied")
        self._token = ""
        self._backlog: list[Local] = []  # records from before there were marks, oldest first
        self._folds: dict[Local, tuple[int, Result]] = {}

    def step(self, live: Mapping[Local, bytes]) -> Progress:
        """`live` has the results of this daemon's own runs so far."""
        if not self._token or not self._token_file.exists():
            self._begin()
        marks = self._records.marks.read()
        # Live runs come first, or a backlog would silence them.
        marked = sorted(marks, key=lambda run: (run in live, run[1]), reverse=True)
        due = marked[: BATCH + len(live)]
        older = self._backlog[: -1 - max(BATCH // 8, BATCH - len(due)) : -1]
        settled, has_more, stopping = self._index([*dict.fromkeys([*due, *older])], live)
        for run in settled:
            self._records.marks.remove(marks.get(run, []))
        for run in set(older) - settled - marks.keys():
            self._records.marks.add(*run)
        if older:
            del self._backlog[-len(older) :]
            history.note_backfill(self._database, self._token, older[-1][1] if self._backlog else "")
        self._folds = {run: fold for run, fold in self._folds.items() if run in marks}
        unindexed = len(self._backlog) + len(marked) - len(due)
        return Progress(unindexed, has_more or bool(self._backlog or (unindexed and settled)) or self._tidy(), stopping)

    def _begin(self) -> None:
        """A store that does not know the token has not been told of what was marked so far."""
        os.makedirs(self._records.marks.directory, 0o700, exist_ok=True)  # from now on, changes are marked
        token, below = "", None
        with suppress(FileNotFoundError):
            below = history.backfill_progress(self._database, token := self._token_file.read_text())
        if below is None:
            history.note_backfill(self._database, token := os.urandom(16).hex(), below := _EVERY_ID)
            write_whole(self._token_file, token.encode())
        runs = self._records.every_run() if below else []
        self._backlog, self._token = sorted((run for run in runs if run[1] < below), key=lambda run: run[1]), token

    def _index(self, runs: list[Local], live: Mapping[Local, bytes]) -> tuple[set[Local], bool, list[Local]]:
        """Which need no more reading, whether any has more to read now, and which are to stop."""
        if not runs:
            return set(), False, []
        keys = {run: (self._owner(run[0]), run[1]) for run in runs}
        with self._database.reading() as store:
            now, rows = self._database.now(), history.rows_of(store, keys.values())
        entries, gone, settled, room, has_more = [], [], set(), BATCH_BYTES, False
        for run, key in keys.items():
            directory, row, unread = self._records.directory(*run), rows.get(key), 0
            is_finished = run not in live and not os.path.exists(f"{directory}/{UNFINISHED}")
            try:
                result = self._result(run, live.get(run), is_finished)
                size = os.path.getsize(path := f"{directory}/{EVENTS}")
                if result and result.started and (age := now - result.started.timestamp()) < history.KEPT_SECONDS:
                    copied, content = row.copied if row else 0, b""
                    if self._database.is_shared and age < history.COPIES_KEPT_SECONDS:
                        wanted = max(0, min(size, history.MAX_COPY_BYTES) - copied)
                        content = _read(path, copied, min(wanted, room, RUN_BYTES))
                        room, unread = room - len(content), wanted - len(content)
                    if content or _is_news(result, row, now):
                        entries.append(Entry(key[0], result, size, copied, content))
                is_behind = run in self._folds and size - self._folds[run][0] > RUN_BYTES
                has_more = has_more or bool(unread) or is_behind
            except (FileNotFoundError, NotADirectoryError):
                gone.append(key)
                is_finished = True
            if is_finished and not unread:
                settled.add(run)
        if entries or gone:
            history.write(self._database, self._machine, entries, gone)
        stopping = [run for run, key in keys.items() if run in live and key in rows and rows[key].is_stopping]
        return settled, has_more, stopping

    def _result(self, run: Local, so_far: bytes | None, is_finished: bool) -> Result | None:
        directory = self._records.directory(*run)
        fold = self._folds.pop(run, None) or (0, Result())
        if so_far:
            return msgspec.json.decode(so_far, type=Result)
        result = self._records.read(*run) if is_finished else read_result(directory)
        if not result and not is_finished and not self._database.is_shared:  # in a fleet, its own daemon reports it
            result = self._fold(run, f"{directory}/{EVENTS}", *fold)
        return result and msgspec.structs.replace(result, id=run[1])

    def _fold(self, run: Local, path: str, offset: int, result: Result) -> Result:
        """A live run of another daemon, such as a private one, from where it was last read."""
        with open(path, "rb") as file:
            file.seek(offset)
            for line in file.readlines(RUN_BYTES):
                if line.endswith(b"\n"):
                    count_line(result, line)
                    offset, result.events = offset + len(line), result.events + 1
        self._folds[run] = offset, result
        return result

    def _tidy(self) -> bool:
        """True if there is more to do. Daemons that live for one run share their schedule by a file."""
        with suppress(FileNotFoundError):
            if abs(time.time() - self._tidied.stat().st_mtime) < TIDYING_SECONDS:
                return False
        if history.forget_old(self._database):
            return True
        approvals.forget_old(self._database)
        if not self._backlog:
            history.note_backfill(self._database, self._token, "")
        self._tidied.touch()
        return False


def _is_news(result: Result, row: Any, now: float) -> bool:
    if not row or (row.events, row.is_running) != (result.events, result.state == "running"):
        return True
    return bool(row.is_running and row.seen < now - HEARTBEAT_SECONDS)


def _read(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        return os.pread(file.fileno(), size, offset)
