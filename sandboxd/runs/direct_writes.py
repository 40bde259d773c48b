"""Weighs what a jail has written straight to the host. It is for threads, since a mount may be slow."""

import asyncio
import os
import subprocess
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL, PIPE
from typing import NamedTuple, Self

from sandboxd import linux
from sandboxd.jail.steps import Bind, Step

_COARSE_CLOCK = 5  # by which the kernel stamps files


class Weight(NamedTuple):
    size: int = 0
    files: int = 0


class DirectWrites:
    """No listing from before the run is kept, as making one would delay it.

    So what has changed since is counted, but no more than its disk has lost, or a renamed file would count too.
    """

    def __init__(self, steps: Iterable[Step]) -> None:
        self._sources = [step.source for step in steps if isinstance(step, Bind) and step.writable]
        self._since = time.clock_gettime_ns(_COARSE_CLOCK)
        self._most_free: dict[int, int] = {}  # by device, as is the next
        self._lost: dict[int, int] = {}

    @classmethod
    async def of(cls, steps: Iterable[Step]) -> Self:
        """Before the jail starts."""
        if writes := cls(steps):
            await asyncio.to_thread(writes.watch_disks)
        return writes

    def __bool__(self) -> bool:
        return bool(self._sources)

    def watch_disks(self) -> int:
        """By how much they have filled since the last call. It is cheap."""
        growth = 0
        for source in self._sources:
            with suppress(OSError), linux.closing(linux.open_without_links(source)) as fd:
                device, disk = os.fstat(fd).st_dev, os.fstatvfs(fd)
                free = disk.f_bfree * disk.f_frsize
                self._most_free[device] = most = max(free, self._most_free.get(device, 0))
                growth += max(0, most - free - self._lost.get(device, 0))
                self._lost[device] = most - free
        return growth

    def weigh(self, state: str, counted: int, matters: int) -> dict[int, Weight]:
        """By device. A mount may hold the daemon's `state`, or share its disk, where the jail has `counted` already.

        It is only an upper bound, which includes what others wrote elsewhere, if that is less than `matters`.
        """
        self.watch_disks()
        if (lost := self._lost_besides(state, counted)).total() < matters:
            return {device: Weight(size) for device, size in lost.items()}
        changed = self._changed(state)
        self.watch_disks()
        lost = self._lost_besides(state, counted)
        return {at: Weight(min(sum(sizes.values()), lost[at]), len(sizes)) for at, sizes in changed.items()}

    def _lost_besides(self, state: str, counted: int) -> Counter[int]:
        return Counter(self._lost) - Counter({os.stat(state).st_dev: counted})

    def _changed(self, state: str) -> dict[int, dict[str, int]]:
        """Sizes by device and inode. A jail can set a file's other times, but not the one that is used here."""
        changed: dict[int, dict[str, int]] = {}
        since = "@{}.{:09}".format(*divmod(self._since - 1, 10**9))
        tests = ["-xdev", "-samefile", state, "-prune", "-o", "-newerct", since, "-printf", r"%i %k\n"]
        run = partial(subprocess.run, env={"PATH": os.defpath}, stdout=PIPE, stderr=DEVNULL, text=True)
        for source in self._sources:
            with suppress(OSError), linux.closing(linux.open_without_links(source)) as fd:
                rows = run(["find", "-H", f"/proc/self/fd/{fd}", *tests], pass_fds=[fd]).stdout.splitlines()
                sizes = changed.setdefault(os.fstat(fd).st_dev, {})
                sizes.update((inode, int(size) << 10) for inode, size in (row.split() for row in rows))
        return changed
