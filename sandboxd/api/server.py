"""Serves the API until told to stop, then ends every run and leaves nothing behind."""

import asyncio
import os
import signal
import socket
import sys

from aiohttp import web

from sandboxd.api import GROUP
from sandboxd.api.operations import OPERATIONS
from sandboxd.api.routing import application
from sandboxd.jail import cgroups
from sandboxd.policy.operator import Operator
from sandboxd.processes.uids import RUNTIME_DIR
from sandboxd.records.store import Store
from sandboxd.runs.daily import DailyBudgets
from sandboxd.runs.disk import DiskWatch
from sandboxd.runs.manager import Runs
from sandboxd.runs.parents import Parents
from sandboxd.runs.recovery import reclaim_abandoned
from sandboxd.runs.run import Shared
from sandboxd.runs.workshop import Workshop
from sandboxd.telemetry.service import Telemetry

SPARES = 2


async def serve(
    listener: socket.socket,
    parents: Parents,
    cgroup_parents: cgroups.Parents,
    operator: Operator,
    lifeline: int | None,
    metrics: socket.socket | None,
) -> None:
    """A daemon with a `lifeline` is one command's own: it keeps no spares, and stops when that pipe closes."""
    loop, stopping, is_private = asyncio.get_running_loop(), asyncio.Event(), lifeline is not None
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, stopping.set)
    name = listener.getsockname()
    address = "@" + name[1:].decode() if is_private else name
    own_paths = [parents.state, RUNTIME_DIR, *([] if is_private else [os.path.realpath(address)])]
    workshop = Workshop(parents, cgroup_parents, 0 if is_private else SPARES)
    state = parents.state
    telemetry = Telemetry(state, lambda: runs.not_ready())
    shared = Shared(
        workshop, Store(state), DiskWatch(state), DailyBudgets(state), operator, address, telemetry, own_paths
    )
    runs: Runs = Runs(shared, state)
    for parent in parents.all:
        parent.on_death = runs.end_all
    await reclaim_abandoned(parents.state)
    workshop.stock_up()

    # Cancelling a handler when its client goes away is what ends an attached run.
    app = application(OPERATIONS, runs, only_root=is_private)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, lingering_time=1, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=1024).start()
    await telemetry.start(metrics)
    if lifeline is None:
        users = (
            f"root and the group {GROUP}" if os.stat(address).st_gid else f"root alone, as there is no group {GROUP}"
        )
        print(f"sandboxd: listening on {address}, for {users}", file=sys.stderr, flush=True)
    else:

        def client_left() -> None:
            loop.remove_reader(lifeline)
            runs.end_all("the client went away", "client-gone")
            stopping.set()

        loop.add_reader(lifeline, client_left)
    await stopping.wait()
    await runs.close()
    await asyncio.gather(workshop.close(), runner.cleanup(), telemetry.close())
    parents.stop()
