"""Brings the commits of a `--live` run to the host while it runs. See workspace/publishing.py."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandboxd.errors import Refusal
from sandboxd.jail.cgroups import Cgroup
from sandboxd.processes.channel import Ready
from sandboxd.runs.staging import Claim
from sandboxd.runs.workshop import Errands
from sandboxd.workers.applying import Apply
from sandboxd.workers.publishing import POLL_SECONDS, Publish, Seen
from sandboxd.workspace.git_layout import HOLD_REFS
from sandboxd.workspace.types import StagedTree

FIRST_POLL_SECONDS = 0.05
MAX_RETRY_SECONDS = 2
REST_SHARE = 2  # after a pass, it rests this many times as long as that worked


@asynccontextmanager
async def publishing_commits(
    errands: Errands, claim: Claim, scratch: str, is_live: bool, cgroup: Cgroup
) -> AsyncIterator[None]:
    """No helper outlives this, so the last apply has the layers to itself."""
    trees = [tree for tree in claim.trees if is_live and "" in tree.git_dirs]
    tasks = [asyncio.create_task(_follow(errands, claim, scratch, tree, cgroup)) for tree in trees]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)


async def _follow(errands: Errands, claim: Claim, scratch: str, tree: StagedTree, cgroup: Cgroup) -> None:
    signs = [f"{scratch}/{tree.layer}/upper/{name}" for name in HOLD_REFS]
    while not any(os.access(path, os.F_OK, follow_symlinks=False) for path in signs):
        await asyncio.sleep(FIRST_POLL_SECONDS)
    what = Apply(claim.caller, claim.run_id, claim.run_uid, scratch, tree, claim.since_ns, False)
    state, pause = None, POLL_SECONDS
    while True:
        seen = Seen(None, 0)
        with suppress(Refusal, OSError):  # whatever lasts, the last apply reports
            seen = await _next_pass(errands, Publish(what, state, cgroup.directories))
        state = seen.state
        pause = min(2 * pause, MAX_RETRY_SECONDS) if state is None else POLL_SECONDS
        await asyncio.sleep(max(pause, REST_SHARE * seen.busy_seconds))


async def _next_pass(errands: Errands, job: Publish) -> Seen:
    helper = await errands.spares.take()
    try:
        await helper.send(job)
        try:
            await helper.receive(Ready)
        except asyncio.CancelledError:
            # Killed while it makes a user namespace, it would leave the process that holds that asleep for ever.
            helper.dismiss()
            with suppress(Refusal):
                await helper.receive(Ready)
            raise
        seen: Seen = (await helper.receive(Seen))[0]
        return seen
    finally:
        await helper.close()
