"""Tidies up after a daemon that died: ends its runs' records, and removes its cgroups and scratch space.

The dead daemon's builder runs this at once, and then the changes are applied as at any other end. If that
died too, the next daemon does it, and keeps the changes: nobody expects them any more.
"""

import asyncio
import glob
import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from sandboxd.errors import EXIT_FAILED
from sandboxd.jail.cgroups import CONTAINERS_GROUP, Cgroup, Freezable
from sandboxd.processes.channel import Message
from sandboxd.processes.warm import wait_for_children
from sandboxd.records.events import Event, RunEnded, RunStarted
from sandboxd.records.record import Record
from sandboxd.records.store import Store
from sandboxd.runs.parents import errand_parent
from sandboxd.runs.parts import remove_cgroup
from sandboxd.runs.staging import KEPT, Claim, settle
from sandboxd.runs.state import remove_tree, try_lock
from sandboxd.runs.workshop import Errands

LISTING_SECONDS = 10  # a workspace on a filesystem that hangs must not keep a daemon from starting

_Settling = Callable[[Record], Awaitable[list[Event]]]


class _HurriedErrands(Errands):
    async def run(self, job: Message, expected: Any, fds: Sequence[int] = ()) -> tuple[Any, list[int]]:
        async with asyncio.timeout(LISTING_SECONDS):
            return await super().run(job, expected, fds)


async def reclaim_abandoned(state: str) -> None:
    for name in os.listdir(f"{state}/daemons"):
        if (lock := try_lock(directory := f"{state}/daemons/{name}")) is not None:
            try:
                await reclaim(directory, may_apply=False)
            except (OSError, ValueError) as error:
                print(f"sandboxd: cannot tidy up {directory}: {error}", file=sys.stderr)
            finally:
                os.close(lock)


async def reclaim(directory: str, may_apply: bool) -> None:
    """Changes that are only kept need a helper too, to list their files."""
    errands = (Errands if may_apply else _HurriedErrands)(parent := errand_parent())
    try:
        await _reclaim(directory, errands, may_apply)
    finally:
        await errands.close()
        parent.stop()


async def _reclaim(directory: str, errands: Errands, may_apply: bool) -> None:
    """The directory goes last, so that whatever stops this halfway, the next daemon starts it again."""
    store = Store(state := os.path.dirname(os.path.dirname(directory)))
    scratches = [entry for entry in os.scandir(directory) if entry.is_dir()]
    for cgroup in _thawed_cgroups(directory):
        await remove_cgroup(cgroup)
    endings = [
        _end_record(store, claim.caller.uid, claim.run_id, partial(_settle, errands, may_apply, claim, scratch.path))
        for scratch in scratches
        if (claim := Claim.read(scratch.path))
    ]
    # A power cut can take a claim. A live run has one before it has a record, so the claims are read second.
    unfinished = await asyncio.to_thread(store.unfinished)
    claimed = {claim.run_id for claim in map(Claim.read, glob.glob(f"{glob.escape(state)}/daemons/*/*/")) if claim}
    endings += [_end_record(store, uid, run_id, None) for uid, run_id in unfinished if run_id not in claimed]
    failures = []
    for ending in endings:
        try:
            await ending
        except OSError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    await asyncio.to_thread(remove_tree, directory)


def _thawed_cgroups(directory: str) -> list[Cgroup]:
    """A frozen jail does not see the daemon go, and under version 1 it outlives SIGKILL."""
    parents = {}
    with suppress(FileNotFoundError, ValueError), open(f"{directory}/cgroups.json") as file:
        parents = json.load(file)
    cgroups = [Cgroup(parents, entry.name) for entry in os.scandir(directory) if entry.is_dir() and parents]
    containers = map(Freezable, glob.glob(f"{glob.escape(directory)}/*/{CONTAINERS_GROUP}"))
    for group in (*cgroups, *containers):
        group.kill_and_thaw()
    return cgroups


async def _end_record(store: Store, uid: int, run_id: str, settle_changes: _Settling | None) -> None:
    if not os.path.isdir(store.directory(uid, run_id)):
        return
    record = await asyncio.to_thread(store.reopen, uid, run_id)
    try:
        if not record.result.events:
            record.add(RunStarted(run_id, uid, 0, [], "", {}, [], [], ["the record of this run's start was lost"]))
        if record.result.state == "running":
            for outcome in await settle_changes(record) if settle_changes else ():
                record.add(outcome)
            record.charge_open_calls()
            record.end(RunEnded("interrupted", EXIT_FAILED, _epitaph(record, settle_changes is not None)))
        else:
            record.write_result()
        await asyncio.to_thread(record.finish)
    finally:
        record.close()


async def _settle(errands: Errands, may_apply: bool, claim: Claim, scratch: str, record: Record) -> list[Event]:
    """The trees whose fate is not on record."""
    on_record, kept = {tree.path for tree in record.result.changes}, f"{record.directory}/{KEPT}"
    moved = [tree for tree in claim.trees if os.path.isdir(f"{kept}/{tree.layer}")]
    if any(tree.path not in on_record for tree in moved):  # the daemon died while it was keeping them: start again
        for entry in os.scandir(kept):
            if entry.is_file():  # the claim, a link to the one in the scratch space
                os.unlink(entry)
        for tree in moved:
            os.rename(f"{kept}/{tree.layer}", f"{scratch}/{tree.layer}")
            on_record.discard(tree.path)
    trees = [tree for tree in claim.trees if tree.path not in on_record]
    rest = replace(claim, trees=trees, waits=claim.waits or not may_apply, direct=claim.direct * may_apply)
    return await settle(errands, rest, scratch, record.directory)


def _epitaph(record: Record, has_claim: bool) -> str:
    facts = {
        "the daemon died": True,
        f"{record.torn_bytes:,} half-written bytes were cut from the record's end": record.torn_bytes,
        "any changes that it had not applied are lost": not has_claim,
        f"the record is left unsigned: {record.damage}": record.damage,
    }
    return "; ".join(fact for fact, holds in facts.items() if holds)


if __name__ == "__main__":
    _thawed_cgroups(sys.argv[1])
    wait_for_children()  # the jails
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    asyncio.run(reclaim(sys.argv[1], may_apply=True))
