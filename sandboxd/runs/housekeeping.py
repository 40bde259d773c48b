"""When old records are removed."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from sandboxd.policy.operator import Retention
from sandboxd.records.retention import sweep

SWEEP_SECONDS = 600


class Housekeeping:
    def __init__(self, state: str, retention: Retention) -> None:
        self._state, self._retention = state, retention
        self._stamp = Path(state, "swept")  # daemons that live for one run share their schedule by it
        self._written = 0
        self._due = asyncio.Event()
        self._task = asyncio.create_task(self._keep())

    def obey(self, retention: Retention) -> None:
        self._retention = retention
        self._due.set()

    def count(self, size: int) -> None:
        """A record has been written."""
        self._written += size
        if self._retention.size and self._written > self._retention.size.bytes // 10:
            self._due.set()

    def close(self) -> None:
        self._task.cancel()

    async def _keep(self) -> None:
        while True:
            age, size = self._retention.age, self._retention.size
            if (age or size) and (self._due.is_set() or self._is_stale()):
                self._due.clear()
                self._written = 0
                with suppress(OSError):
                    self._stamp.write_text(repr(self._retention))
                with suppress(OSError):
                    limits = age.seconds if age else None, size.bytes if size else None
                    await asyncio.to_thread(sweep, f"{self._state}/runs", *limits)
            elif not age and not size:
                self._due.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), self._interval())

    def _interval(self) -> float:
        return max(1, min(SWEEP_SECONDS, age.seconds)) if (age := self._retention.age) else SWEEP_SECONDS

    def _is_stale(self) -> bool:
        with suppress(OSError):
            is_recent = time.time() - os.stat(self._stamp).st_mtime < self._interval() / 2
            return not is_recent or self._stamp.read_text() != repr(self._retention)
        return True
