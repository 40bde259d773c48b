"""Tidies up after a daemon that died: ends its runs' records, and removes its cgroups and scratch space.

The dead daemon's builder runs this at once, and then the changes are applied as at any other end. If that
died too, the next daemon does it, and keeps the changes: nobody expects them any more.
"""

import asyncio
import glob
import json
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from sandboxd.errors import EXIT_FAILED
from sandboxd.jail.cgroups import Cgroup
from sandboxd.records.events import RunEnded, RunStarted, WorkspaceSettled
from sandboxd.records.record import Record
from sandboxd.records.store import Store
from sandboxd.runs.parents import errand_parent
from sandboxd.runs.parts import remove_cgroup
from sandboxd.runs.staging import Claim, settle
from sandboxd.runs.state import remove_tree, try_lock
from sandboxd.runs.workshop import Errands

_Settling = Callable[[str], Awaitable[list[WorkspaceSettled]]]


async def reclaim_abandoned(state: str) -> None:
    for name in os.listdir(f"{state}/daemons"):
        if (lock := try_lock(directory := f"{state}/daemons/{name}")) is not None:
            try:
                await reclaim(directory, None)
            except (OSError, ValueError) as error:
                print(f"sandboxd: cannot tidy up {directory}: {error}", file=sys.stderr)
            finally:
                os.close(lock)


async def reclaim(directory: str, errands: Errands | None) -> None:
    """The directory goes last, so that whatever stops this halfway, the next daemon starts it again."""
    store = Store(state := os.path.dirname(os.path.dirname(directory)))
    cgroup_parents = {}
    with suppress(FileNotFoundError, ValueError), open(f"{directory}/cgroups.json") as file:
        cgroup_parents = json.load(file)
    scratches = [entry for entry in os.scandir(directory) if entry.is_dir()]
    for scratch in scratches if cgroup_parents else ():
        await remove_cgroup(Cgroup(cgroup_parents, scratch.name))
    endings = [
        _end_record(store, claim.caller.uid, claim.run_id, partial(settle, errands, claim, scratch.path))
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


async def _end_record(store: Store, uid: int, run_id: str, settle_changes: _Settling | None) -> None:
    if not os.path.isdir(directory := store.directory(uid, run_id)):
        return
    record = await asyncio.to_thread(store.reopen, uid, run_id)
    try:
        if not record.result.events:
            record.add(RunStarted(run_id, uid, 0, [], "", {}, [], [], ["the record of this run's start was lost"]))
        if record.result.state == "running":
            for outcome in await settle_changes(directory) if settle_changes else ():
                record.add(outcome)
            record.charge_open_calls()
            record.end(RunEnded("interrupted", EXIT_FAILED, _epitaph(record, settle_changes is not None)))
        else:
            record.write_result()
        await asyncio.to_thread(record.finish)
    finally:
        record.close()


def _epitaph(record: Record, has_claim: bool) -> str:
    facts = {
        "the daemon died": True,
        f"{record.torn_bytes:,} half-written bytes were cut from the record's end": record.torn_bytes,
        "any changes that it had not applied are lost": not has_claim,
        f"the record is left unsigned: {record.damage}": record.damage,
    }
    return "; ".join(fact for fact, holds in facts.items() if holds)


async def _main(directory: str) -> None:
    errands = Errands(parent := errand_parent())
    try:
        await reclaim(directory, errands)
    finally:
        await errands.close()
        parent.stop()


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
