"""Where records lie: STATE/runs/UID/RUN. A caller's uid is in every path, so nobody can name another's."""

import os
import re
import threading
import time
from contextlib import suppress
from datetime import datetime

import msgspec

from sandboxd.record_files import EVENTS
from sandboxd.records.marks import Marks
from sandboxd.records.record import UNFINISHED, Record, decode_event, read_result
from sandboxd.records.result import Result
from sandboxd.records.signing import Key

RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{8}")
_TAIL_BYTES = 64 << 10


class _Timed(msgspec.Struct):
    time: datetime


def count_line(result: Result, line: bytes) -> None:
    with suppress(ValueError):
        result.count(msgspec.json.decode(line, type=_Timed).time, decode_event(line))


def new_run_id() -> str:
    """Ids sort by the time they were made."""
    seconds, fraction = divmod(time.time(), 1)
    return (
        time.strftime("%Y%m%d-%H%M%S-", time.gmtime(seconds)) + f"{int(fraction * 4096):03x}{os.urandom(3).hex()[:5]}"
    )


class Store:
    def __init__(self, state: str) -> None:
        self.key = Key(state)
        self._state, self._top = state, f"{state}/runs"
        self.marks = Marks(state)
        self._loading: threading.Thread | None = None

    def directory(self, uid: int, run_id: str) -> str:
        return f"{self._top}/{uid}/{run_id}"

    def create(self, uid: int, run_id: str) -> Record:
        os.makedirs(directory := self.directory(uid, run_id), 0o700)
        record = Record(directory, self.key)
        record.companions += [self.key.path, self._state, self._top, os.path.dirname(directory)]
        record.begin()
        self.marks.add(uid, run_id)
        if not self._loading:  # while the command runs
            self._loading = threading.Thread(target=self._load_key)
            self._loading.start()
        return record

    def _load_key(self) -> None:
        with suppress(OSError):  # the first signature will say why
            _ = self.key.public

    def reopen(self, uid: int, run_id: str) -> Record:
        """Blocks."""
        record = Record.reopen(self.directory(uid, run_id), self.key)
        record.companions += [self.key.path, self._state]
        self.marks.add(uid, run_id)
        return record

    def every_run(self) -> list[tuple[int, str]]:
        """Each owner and id. Blocks."""
        owners = map(int, filter(str.isdecimal, os.listdir(self._top)))
        return [(uid, run_id) for uid in owners for run_id in filter(RUN_ID.fullmatch, self.ids(uid))]

    def unfinished(self) -> list[tuple[int, str]]:
        """The owner and id of each run that is going, or whose end may not have reached the disk. Blocks."""
        return [
            (uid, run_id)
            for uid, run_id in self.every_run()
            if os.path.exists(f"{self.directory(uid, run_id)}/{UNFINISHED}")
            or not read_result(self.directory(uid, run_id))
        ]

    def ids(self, uid: int) -> list[str]:
        """Newest first."""
        try:
            return sorted(os.listdir(f"{self._top}/{uid}"), reverse=True)
        except FileNotFoundError:
            return []

    def read(self, uid: int, run_id: str) -> Result | None:
        """With no result.json, only what the first and last events say."""
        if not RUN_ID.fullmatch(run_id):
            return None
        if result := read_result(directory := self.directory(uid, run_id)):
            return result
        try:
            with open(f"{directory}/{EVENTS}", "rb") as file:
                first = file.readline()
                file.seek(max(len(first), os.fstat(file.fileno()).st_size - _TAIL_BYTES))
                last = file.read(_TAIL_BYTES).splitlines()
        except FileNotFoundError:
            return None
        result = Result(id=run_id, caller=uid)
        for line in (first, *(line for line in last if b'"type":"run.ended"' in line)):
            count_line(result, line)
        return result if first else None
