"""Stops every jail and container of a run, so that none can watch the machine while an enclave works."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sandboxd.errors import Refusal
from sandboxd.jail.cgroups import Freezable

FREEZE_SECONDS = 10
_PATIENCE = 10  # looks at a jail, before it is let go for a moment


class Freezer:
    def __init__(self) -> None:
        self._is_frozen = False
        self._groups: set[Freezable] = set()
        self._turn = asyncio.Lock()

    async def add(self, group: Freezable) -> None:
        """Before its command starts. It waits for any thaw."""
        async with self._turn:
            await asyncio.to_thread(group.make_freezable)
            self._groups = {group, *(each for each in self._groups if each.exists)}

    @asynccontextmanager
    async def frozen(self) -> AsyncIterator[None]:
        async with self._turn:
            self._is_frozen, deadline = True, time.monotonic() + FREEZE_SECONDS
            try:
                for group in self._groups:
                    await _freeze(group, deadline)
                yield
            finally:
                self._is_frozen = False
                for group in self._groups:
                    group.thaw()

    def kill_if_frozen(self) -> None:
        """The enclave may still be at work, so none of them may run again."""
        for group in self._groups if self._is_frozen else ():
            group.kill_and_thaw()


async def _freeze(group: Freezable, deadline: float) -> None:
    """A thread cannot freeze while it waits for one that has: in sysinfo for init, or in exec for its siblings."""
    for attempt in itertools.count(1):
        if group.freeze():
            return
        if time.monotonic() > deadline:
            raise Refusal(f"the agent's jail did not freeze in {FREEZE_SECONDS} s")
        if attempt % _PATIENCE == 0:
            group.thaw()
        await asyncio.sleep(0.001)
