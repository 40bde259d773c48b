"""Tidies up after a daemon that died: ends its runs' records, and removes its cgroups and scratch space.

The dead daemon's builder runs this at once, and then the changes are applied as at any other end. If that
died too, the next daemon does it, and keeps the changes: nobody expects them any more.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress

from sandboxd.errors import EXIT_FAILED
from sandboxd.jail.cgroups import Cgroup
from sandboxd.records.events import RunEnded
from sandboxd.records.record import Record
from sandboxd.records.store import Store
from sandboxd.runs.parents import errand_parent
from sandboxd.runs.parts import remove_cgroup
from sandboxd.runs.staging import Claim, settle
from sandboxd.runs.state import remove_tree, try_lock
from sandboxd.runs.workshop import Errands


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
    store = Store(os.path.dirname(os.path.dirname(directory)))
    cgroup_parents = {}
    with suppress(FileNotFoundError, ValueError), open(f"{directory}/cgroups.json") as file:
        cgroup_parents = json.load(file)
    for scratch in [entry for entry in os.scandir(directory) if entry.is_dir()]:
        if cgroup_parents:
            await remove_cgroup(Cgroup(cgroup_parents, scratch.name))
        if claim := Claim.read(scratch.path):
            await _end_record(store.directory(claim.caller.uid, claim.run_id), claim, scratch.path, errands)
    await asyncio.to_thread(remove_tree, directory)


async def _end_record(directory: str, claim: Claim, scratch: str, errands: Errands | None) -> None:
    if not os.path.exists(f"{directory}/events.jsonl"):
        return
    record = await asyncio.to_thread(Record.reopen, directory)
    try:
        if record.result.state == "running":
            for outcome in await settle(errands, claim, scratch, directory):
                record.add(outcome)
            record.charge_open_calls()
            record.add(RunEnded("interrupted", EXIT_FAILED, "the daemon died"))
        record.write_result()
    finally:
        record.close()


async def _main(directory: str) -> None:
    errands = Errands(parent := errand_parent())
    try:
        await reclaim(directory, errands)
    finally:
        await errands.close()
        parent.stop()


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
