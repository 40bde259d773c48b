"""Stops every jail of a run, so that none can watch the machine while an enclave works."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandboxd.errors import Refusal
from sandboxd.jail.cgroups import Cgroup

FREEZE_SECONDS = 10


class Freezer:
    def __init__(self) -> None:
        self.is_frozen = False
        self._groups: set[Cgroup] = set()
        self._turn = asyncio.Lock()

    async def add(self, group: Cgroup) -> None:
        """Before its command starts. It waits for any thaw."""
        async with self._turn:
            await asyncio.to_thread(group.make_freezable)
            self._groups = {group, *(each for each in self._groups if each.exists)}

    @asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        async with self._turn:
            self.is_frozen, deadline = True, time.monotonic() + FREEZE_SECONDS
            try:
                while not all([group.freeze() for group in self._groups]):  # noqa: C419
                    if time.monotonic() > deadline:
                        raise Refusal(f"the agent's jail did not freeze in {FREEZE_SECONDS} s")
                    await asyncio.sleep(0.001)
                yield
            finally:
                self.thaw()

    def thaw(self) -> None:
        self.is_frozen = False
        for group in self._groups:
            group.thaw()
