"""Bounds what jails write. Free space is cheap to read, so a jail is measured only when it could be over."""

import asyncio
import os
import stat
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sandboxd.errors import Refusal
from sandboxd.runs.direct_writes import DirectWrites, Weight
from sandboxd.runs.parts import Jail

POLL_SECONDS = 0.05
REMEASURE_SECONDS = 5  # in any case, since others' deletions can hide a jail's growth
FLOOR_BYTES = 256 << 20  # or a twentieth of a small disk
FLOOR_INODES = 1000
FULL_BYTES = 1 << 20  # or a hundredth of a small disk. With less than this left, writes are failing
FULL_INODES = 16
RELIEF_SECONDS = 2  # for the space of a run that was ended to come back
_NOT_A_WRITER = 1 << 20
_BYTES_A_FILE = 4096  # by which files are weighed when it is inodes that are short


@dataclass(eq=False)
class Allowance:
    jail: Jail
    limit: int
    exceeded: Callable[[str], None]
    direct: DirectWrites = field(default_factory=lambda: DirectWrites(()))
    kept: Sequence[str] = ()  # the names in its scratch space that outlast it
    measured: int = 0
    growth: int = 0  # of the whole disk, and of those of its direct mounts, since then
    scratch: int = 0  # what it gives back when it ends
    lasting: Weight = field(default_factory=Weight)  # what then stays on the state's disk
    weight: int = 0  # how much it has of what the disk is short of
    excused: int | None = 0  # what of that it had when another run left the disk short. None until it is weighed
    lasted: int | None = None  # the size of `lasting` when the disk was found short
    due: float = field(default_factory=lambda: time.monotonic() + REMEASURE_SECONDS)
    measuring: asyncio.Task[None] | None = None

    @property
    def blame(self) -> int:
        return 0 if self.excused is None else self.weight - self.excused


class DiskWatch:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._allowances: set[Allowance] = set()
        self._leaving: set[Allowance] = set()
        self._free = 0
        self._margin = 0  # the room above the floor
        self._is_short = self._lacks_inodes = False  # it is short below twice the floor
        self._relief_due = 0.0
        self.full_message = f"the disk of {directory} is full; free some space there"
        self._watching: asyncio.Task[None] | None = None

    def check_room(self) -> None:
        if self._is_low():
            raise Refusal(f"the disk of {self._directory} is almost full; free some space there")

    def room_for_a_record(self) -> int:
        """A record outlasts its run, so one that reached the floor would be paid for by the other runs."""
        disk = os.statvfs(self._directory)
        return max((disk.f_bavail * disk.f_frsize - _floor(disk)) // 2, _floor(disk) // 8)

    def is_full(self) -> bool:
        disk = os.statvfs(self._directory)
        least = min(FULL_BYTES, disk.f_blocks * disk.f_frsize // 100)
        return disk.f_bavail * disk.f_frsize < least or (disk.f_files > 0 and disk.f_ffree < FULL_INODES)

    def add(self, allowance: Allowance) -> None:
        if not self._is_low():
            self._relief_due = 0
        self._allowances.add(allowance)
        if not self._watching or self._watching.done():
            self._watching = asyncio.create_task(self._watch())

    async def settle(self, allowance: Allowance) -> None:
        """A last look, for a command that overran between two polls."""
        self._is_low()
        self._allowances.discard(allowance)
        self._leaving.add(allowance)
        try:
            if allowance.measuring:
                await allowance.measuring
            await self._look_at(allowance, is_due=self._is_short)
        finally:
            self._leaving.remove(allowance)
        if self._is_short and max(allowance.lasting.size, allowance.lasting.files * _BYTES_A_FILE) > _NOT_A_WRITER:
            for each in self._allowances:
                each.excused = each.lasted = None
        if self.is_full() and time.monotonic() > self._relief_due:
            allowance.exceeded(self.full_message)

    def _is_low(self) -> bool:
        disk = os.statvfs(self._directory)
        free = disk.f_bfree * disk.f_frsize
        for allowance in self._allowances:
            allowance.growth += max(0, self._free - free)
        self._free = free
        self._lacks_inodes = disk.f_files > 0 and disk.f_ffree < FLOOR_INODES
        self._margin = disk.f_bavail * disk.f_frsize - _floor(disk)
        self._is_short = self._margin < _floor(disk) or self._lacks_inodes
        return self._margin < 0 or self._lacks_inodes

    async def _watch(self) -> None:
        free_when_weighed = None
        while self._allowances:
            await asyncio.sleep(POLL_SECONDS)
            if not (is_low := self._is_low()):
                self._relief_due = 0
            if is_low or (self._is_short and self._free != free_when_weighed):
                before, by_files = {each: each.weight for each in self._allowances}, self._lacks_inodes
                free_when_weighed = self._free
                await asyncio.gather(*(self._weigh(each, by_files) for each in self._allowances))
                if self._leaving:  # one of those may be to blame
                    free_when_weighed = None
                elif is_low:
                    self._relieve(before, "made the most files" if by_files else "written the most")
                else:
                    self._forestall()
                continue
            for each in self._allowances:
                if not self._is_short:
                    each.excused, each.lasted, free_when_weighed = 0, None, None
                is_due = each.measured + each.growth >= each.limit or each.due < time.monotonic()
                if (is_due or each.direct) and (not each.measuring or each.measuring.done()):
                    each.measuring = asyncio.create_task(self._look_at(each, is_due))

    async def _weigh(self, allowance: Allowance, by_files: bool) -> None:
        if allowance.measuring:
            await allowance.measuring
        allowance.measuring = asyncio.create_task(self._measure(allowance))
        await allowance.measuring
        if by_files:
            files = sum(await asyncio.to_thread(_du, "--inodes", allowance)) + allowance.lasting.files
        allowance.weight = files * _BYTES_A_FILE if by_files else allowance.scratch + allowance.lasting.size
        if allowance.excused is None:
            allowance.excused = allowance.weight
        if allowance.lasted is None:
            allowance.lasted = allowance.lasting.size

    def _forestall(self) -> None:
        """What outlasts a run must stop short of the floor. Ending the run frees none of it, so only growth counts."""
        growth = {each: each.lasting.size - each.lasted for each in self._allowances if each.lasted is not None}
        if max(growth.values(), default=0) > max(self._margin, _NOT_A_WRITER):
            max(growth, key=growth.__getitem__).exceeded("the disk is almost full, and this run has written the most")

    def _relieve(self, before: dict[Allowance, int], deed: str) -> None:
        """Ends the largest writer. If that frees nothing, or there is none, a full disk ends every run."""
        is_waiting = time.monotonic() < self._relief_due
        # While space is on its way back, only a run that keeps writing is in the way.
        writers = [
            each
            for each in self._allowances
            if min(each.blame, each.weight - is_waiting * before.get(each, 0)) > _NOT_A_WRITER
        ]
        if not is_waiting and (self._relief_due or not writers) and self.is_full():
            for each in self._allowances:
                each.exceeded(self.full_message)
        elif writers:
            largest = max(writers, key=lambda each: each.blame)
            largest.exceeded(f"the disk is almost full, and this run has {deed}")
            self._relief_due = time.monotonic() + RELIEF_SECONDS

    async def _look_at(self, allowance: Allowance, is_due: bool) -> None:
        if allowance.direct:
            growth = await asyncio.to_thread(allowance.direct.watch_disks)
            allowance.growth += growth
        if is_due or allowance.measured + allowance.growth >= allowance.limit:
            await self._measure(allowance)

    async def _measure(self, allowance: Allowance) -> None:
        began, allowance.growth = time.monotonic(), 0
        kept, allowance.scratch = await asyncio.to_thread(_bytes_used, allowance)
        used, direct = kept + allowance.scratch, {}
        if allowance.direct:
            matters = 0 if self._is_short else allowance.limit - used
            direct = await asyncio.to_thread(allowance.direct.weigh, self._directory, used, matters)
        here = direct.get(os.stat(self._directory).st_dev, Weight())
        allowance.lasting = Weight(kept + here.size, here.files)
        allowance.measured = used + sum(each.size for each in direct.values())
        allowance.due = time.monotonic() + max(REMEASURE_SECONDS, 50 * (time.monotonic() - began))
        if allowance.measured >= allowance.limit:
            allowance.exceeded(f"the run reached its disk limit of {allowance.limit >> 20}M; raise it with --disk")


def _floor(disk: os.statvfs_result) -> int:
    return min(FLOOR_BYTES, disk.f_blocks * disk.f_frsize // 20)


def _du(unit: str, allowance: Allowance) -> tuple[int, int]:
    """What is kept, and the rest. du counts nothing twice."""
    top = allowance.jail.scratch
    command = ["du", "-s0", unit, *(f"{top}/{name}" for name in allowance.kept), top]
    du = subprocess.run(command, env={"PATH": os.defpath}, capture_output=True, check=False)
    sizes = {
        os.fsdecode(path): int(size) for size, path in (row.split(b"\t", 1) for row in du.stdout.split(b"\0")[:-1])
    }
    rest = sizes.pop(top, 0)
    return sum(sizes.values()), rest


def _bytes_used(allowance: Allowance) -> tuple[int, int]:
    kept, rest = _du("-B1", allowance)
    unnamed: dict[tuple[int, int], int] = {}
    with suppress(OSError):  # the jail may have gone, and the watch must go on
        for pid in allowance.jail.cgroup.processes():
            with suppress(OSError):
                unnamed |= _deleted_but_held(pid)
    return kept, rest + sum(unnamed.values())


def _deleted_but_held(pid: int) -> dict[tuple[int, int], int]:
    found = {}
    for table in ("fd", "map_files"):
        for name in os.listdir(f"/proc/{pid}/{table}"):
            with suppress(OSError):
                if os.readlink(link := f"/proc/{pid}/{table}/{name}").endswith(" (deleted)"):
                    status = os.stat(link)
                    is_on_disk = not os.readlink(link).startswith(("/memfd:", "/dev/", "/SYSV"))
                    if is_on_disk and stat.S_ISREG(status.st_mode):
                        found[status.st_dev, status.st_ino] = status.st_blocks * 512
    return found
