"""Serves the API until told to stop or replaced, then sees its runs out and leaves nothing behind."""

import asyncio
import logging
import os
import signal
import sys
import time

from aiohttp import web

from sandboxd import __version__
from sandboxd.api import GROUP, journal, succession
from sandboxd.api.operations import OPERATIONS
from sandboxd.api.routing import Reloaded, application
from sandboxd.api.setup import Setup
from sandboxd.api.systemd import Notifier
from sandboxd.errors import Refusal, explain
from sandboxd.jail import cgroups
from sandboxd.policy.operator import Operator
from sandboxd.policy.operator_file import read_operator
from sandboxd.processes.uids import RUNTIME_DIR
from sandboxd.records.store import Store
from sandboxd.runs.daily import DailyBudgets
from sandboxd.runs.disk import DiskWatch
from sandboxd.runs.manager import Busy, Runs
from sandboxd.runs.parents import Parents
from sandboxd.runs.recovery import reclaim_abandoned
from sandboxd.runs.shared import Shared
from sandboxd.runs.storage import Storage
from sandboxd.runs.workshop import Workshop
from sandboxd.telemetry.service import Telemetry

SPARES = 2
MAX_URL_BYTES = 16384  # room for the longest filters, at 12 bytes a character
TIDYING_SECONDS = 90  # what systemd is asked to allow beyond the patience, to apply the changes of ended runs
LINGER_SECONDS = 600  # for which a replaced daemon with no run left still serves its open connections
RELOAD_SECONDS = 15  # from an installer's switch of the command to its request for a reload
_FOREVER = 31 * 86400  # no run's timeout is longer


async def serve(setup: Setup, parents: Parents, cgroup_parents: cgroups.Parents, operator: Operator) -> None:
    await Server(setup, parents, cgroup_parents, operator).serve()


class Server:
    def __init__(self, setup: Setup, parents: Parents, cgroup_parents: cgroups.Parents, operator: Operator) -> None:
        self._setup, self._parents = setup, parents
        is_private, name, state = setup.lifeline is not None, setup.listener.getsockname(), parents.state
        self._address: str = "@" + name[1:].decode() if is_private else name
        self.own_address: str | None = setup.own_listener.getsockname() if setup.own_listener else None
        self.moved_to: str | None = None
        self._workshop = Workshop(parents, cgroup_parents, 0 if is_private else SPARES)
        kind = journal.JournalledTelemetry if journal.is_connected() else Telemetry
        self._telemetry = kind(state, lambda: self.runs.not_ready())
        self._storage = Storage(state, operator.settings.store)
        shared = Shared(
            self._workshop,
            Store(state),
            DiskWatch(state),
            self._storage,
            DailyBudgets(self._storage),
            operator,
            self.own_address or self._address,
            self._telemetry,
            [state, RUNTIME_DIR, *([] if is_private else [os.path.realpath(self._address)])],
        )
        self.runs: Runs = Runs(shared, state)
        for parent in parents.all:
            parent.on_death = self.runs.end_all
        # Cancelling a handler when its client goes away is what ends an attached run.
        app = application(OPERATIONS, self, only_root=is_private)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=logging.Logger("quiet", logging.CRITICAL),  # it sees only bad HTTP: routing.py reports our faults
            lingering_time=1,
            shutdown_timeout=1,
            auto_decompress=False,
            max_line_size=MAX_URL_BYTES,
        )
        self._notifier, self._reloading = Notifier(), asyncio.Lock()
        self._leaving = asyncio.Event()  # stopped or replaced
        self._stops: list[asyncio.Task[None]] = []

    async def serve(self) -> None:
        setup = self._setup
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        await reclaim_abandoned(self._parents.state)
        self._workshop.stock_up()
        await self._runner.setup()
        if setup.own_listener:
            await web.SockSite(self._runner, setup.own_listener, backlog=1024).start()
        await self._telemetry.start(setup.metrics and setup.metrics.dup())
        if setup.predecessor:
            await setup.predecessor.relieve()
        await (public := web.SockSite(self._runner, setup.listener.dup(), backlog=1024)).start()
        self._announce()

        await self._leaving.wait()
        if self.moved_to:
            await public.stop()
            await self._telemetry.stop_serving()
            await self._let_requests_finish()  # one may be about to start a run
            await self.runs.close(_FOREVER)
            await self._let_requests_finish()  # one may still be reading a run's output
        await asyncio.gather(*self._stops)
        if setup.predecessor:
            await setup.predecessor.wait()
        await asyncio.gather(self._workshop.close(), self._runner.cleanup(), self._telemetry.close())
        self._parents.stop()

    def _announce(self) -> None:
        if (lifeline := self._setup.lifeline) is not None:
            asyncio.get_running_loop().add_reader(lifeline, self._client_left, lifeline)
            return
        has_group = os.stat(self._address).st_gid
        users = f"root and the group {GROUP}" if has_group else f"root alone, as there is no group {GROUP}"
        print(f"sandboxd: listening on {self._address}, for {users}", file=sys.stderr, flush=True)
        self._notifier.tell("READY=1", f"STATUS=Serving, version {__version__}")
        self._notifier.keep_alive()

    def _client_left(self, lifeline: int) -> None:
        asyncio.get_running_loop().remove_reader(lifeline)
        self.runs.end_all("the client went away", "client-gone")
        self._stop()

    def _stop(self) -> None:
        """A second time, it has no patience."""
        patience = 0 if self._stops else self._setup.patience
        status = f"Stopping; live runs have {patience:g} s to finish"
        journal.log(journal.INFO, status.lower())
        extension = round((patience + TIDYING_SECONDS) * 1e6)
        self._notifier.tell("STOPPING=1", f"STATUS={status}", f"EXTEND_TIMEOUT_USEC={extension}")
        if self._setup.predecessor:
            self._setup.predecessor.stop()
        self._stops.append(asyncio.create_task(self.runs.close(patience)))
        self._leaving.set()

    async def _let_requests_finish(self) -> None:
        server, deadline = self._runner.server, time.monotonic() + LINGER_SECONDS
        while server and server.connections and not self._stops and time.monotonic() < deadline:
            await asyncio.sleep(0.1)

    async def reload(self) -> Reloaded:
        async with self._reloading:
            self._check_serving()
            is_upgrade = bool(self.own_address) and succession.is_superseded()
            try:
                if is_upgrade:
                    sockets = {"api": self._setup.listener, "metrics": self._setup.metrics}
                    handed = {name: sock.fileno() for name, sock in sockets.items() if sock}
                    await succession.start_successor(handed, self._yield_to)
                else:
                    self._obey(read_operator(self._setup.config))
            except (Refusal, OSError) as error:
                journal.log(journal.ERROR, f"not reloaded: {journal.quoted(explain(error))}")
                raise Refusal(f"{explain(error)}; the daemon carries on as it was") from None
            done = f"version {__version__} has handed over" if is_upgrade else "read the operator's file again"
            journal.log(journal.INFO, done)
            return Reloaded(is_upgrade)

    def _obey(self, operator: Operator) -> None:
        if operator.settings.store != self._storage.settings:
            raise Refusal("live runs hold budgets and leases in the store, so a change of `store` needs a restart")
        self.runs.obey(operator)

    async def await_upgrade(self) -> None:
        """An installer puts the new client in place before the new daemon."""
        deadline = time.monotonic() + RELOAD_SECONDS
        while self.own_address and succession.is_superseded() and not self._leaving.is_set():
            if time.monotonic() > deadline and not self._reloading.locked():
                return
            await asyncio.sleep(0.1)

    def _yield_to(self, pid: int) -> None:
        self._check_serving()
        self._notifier.yield_to(pid)
        self.moved_to = self._address
        self._leaving.set()

    def _check_serving(self) -> None:
        if self._leaving.is_set():
            raise Busy("the daemon is stopping, or has just been replaced; try again")
