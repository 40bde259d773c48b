"""When the index of runs is brought up to date.

On one machine that is when somebody reads it, so that no run waits for the store. In a fleet it is every second, since
the reader may be elsewhere, and that is also how a daemon hears that one of its runs is to stop.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from sandboxd.errors import Refusal
from sandboxd.records.record import to_json
from sandboxd.records.store import Store
from sandboxd.runs.run import GRACE_SECONDS, Run
from sandboxd.runs.storage import Storage

if TYPE_CHECKING:
    from sandboxd.runs.indexer import Indexer, Progress
    from sandboxd.store.database import Database

FLEET_SECONDS = 1
IDLE_SECONDS = 600
CLOSING_SECONDS = 5  # what is not in a fleet's store by then waits for this machine's next daemon


class History:
    def __init__(self, records: Store, storage: Storage, live: Callable[[], Iterable[Run]]) -> None:
        self._records, self._storage, self._live = records, storage, live
        self._thread = ThreadPoolExecutor(1)
        self._indexer: Indexer | None = None
        self._due = asyncio.Event()
        self._task = asyncio.create_task(self._keep())

    async def refresh(self) -> Progress:
        """Indexes the newest changes, and leaves any others to the background. Raises Refusal."""
        runs = {(run.owner, run.id): run for run in self._live() if run.result.started}
        so_far = {key: to_json(run.result) for key, run in runs.items()}

        def step(database: Database) -> Progress:
            from sandboxd.runs.indexer import Indexer

            self._indexer = self._indexer or Indexer(
                self._records, database, self._storage.machine, self._storage.owner
            )
            return self._indexer.step(so_far)

        progress = await self._storage.ask(step, self._thread)
        for key in progress.stopping:
            runs[key].end("stopped", "the run was stopped", GRACE_SECONDS)
        if progress.has_more:
            self._due.set()
        return progress

    async def close(self) -> None:
        """Once the runs have ended. A fleet's machine may be about to vanish."""
        self._task.cancel()
        if self._storage.is_shared:
            with suppress(Refusal, OSError):  # a timeout too
                async with asyncio.timeout(CLOSING_SECONDS):
                    while (progress := await self.refresh()).has_more and not progress.unindexed:
                        pass

    async def _keep(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), FLEET_SECONDS if self._storage.is_shared else IDLE_SECONDS)
            self._due.clear()
            if self._storage.is_shared or os.path.isdir(self._records.marks.directory):
                with suppress(Refusal, OSError):  # the marks stay, and a reader is told why
                    await self.refresh()
