"""Where records lie: STATE/runs/UID/RUN. A caller's uid is in every path, so nobody can name another's."""

import os
import re
import time
from contextlib import suppress
from datetime import datetime

import msgspec

from sandboxd.records.events import RunStarted
from sandboxd.records.record import Record
from sandboxd.records.result import Result

_RUN_ID = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9a-f]{8}")


class _Timed(msgspec.Struct):
    time: datetime


def new_run_id() -> str:
    """Ids sort by the time they were made."""
    seconds, fraction = divmod(time.time(), 1)
    return (
        time.strftime("%Y%m%d-%H%M%S-", time.gmtime(seconds)) + f"{int(fraction * 4096):03x}{os.urandom(3).hex()[:5]}"
    )


class Store:
    def __init__(self, state: str) -> None:
        self._top = f"{state}/runs"

    def directory(self, uid: int, run_id: str) -> str:
        return f"{self._top}/{uid}/{run_id}"

    def create(self, uid: int, run_id: str) -> Record:
        os.makedirs(directory := self.directory(uid, run_id), 0o700)
        return Record(directory)

    def ids(self, uid: int) -> list[str]:
        """Newest first."""
        try:
            return sorted(os.listdir(f"{self._top}/{uid}"), reverse=True)
        except FileNotFoundError:
            return []

    def read(self, uid: int, run_id: str) -> Result | None:
        """Of a run that has not ended, only what its first event says."""
        if not _RUN_ID.fullmatch(run_id):
            return None
        directory = self.directory(uid, run_id)
        with suppress(FileNotFoundError, msgspec.DecodeError), open(f"{directory}/result.json", "rb") as file:
            return msgspec.json.decode(file.read(), type=Result)
        with suppress(FileNotFoundError, msgspec.DecodeError), open(f"{directory}/events.jsonl", "rb") as file:
            line, result = file.readline(), Result()
            result.count(msgspec.json.decode(line, type=_Timed).time, msgspec.json.decode(line, type=RunStarted))
            return result
        return None
