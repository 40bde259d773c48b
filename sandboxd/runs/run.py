"""One run, top to bottom: gather its parts, launch, wait, settle, reply, and only then tear down."""

import asyncio
import os
import signal
import sys
import time
import traceback
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from msgspec.structs import replace

from firewall.canaries import CanaryWatch
from proxy.mcp.github.rules import GH_SOCKET
from sandboxd import linux
from sandboxd.errors import EXIT_FAILED, Refusal, explain
from sandboxd.jail.plan import Plan
from sandboxd.jail.protocol import Exited, Launch, Signal, Started
from sandboxd.policy.lease_model import Lease
from sandboxd.processes.channel import Message, Ready
from sandboxd.processes.children import Died
from sandboxd.record_files import RECORD_FILES, TRANSCRIPTS
from sandboxd.records.events import Consumption, Event, FilesChanged, MountOmitted, Reason, RunEnded, Signalled
from sandboxd.records.record import Record
from sandboxd.records.result import Result
from sandboxd.records.store import new_run_id
from sandboxd.runs import staging
from sandboxd.runs.alerts import Patterns
from sandboxd.runs.crew import Crew
from sandboxd.runs.daily import DailyAccount
from sandboxd.runs.direct_writes import DirectWrites
from sandboxd.runs.disk import Allowance
from sandboxd.runs.enclaves import Enclaves
from sandboxd.runs.ending import Cause, conclude
from sandboxd.runs.leases import Tenancy
from sandboxd.runs.live_commits import publishing_commits
from sandboxd.runs.order import Order
from sandboxd.runs.parts import Jail
from sandboxd.runs.service import PROXY_EVENTS
from sandboxd.runs.shared import Shared
from sandboxd.runs.streams import Streams
from sandboxd.runs.tools import Tools
from sandboxd.workers.errands import Export
from sandboxd.workers.service import ServeModels

START_SECONDS = 60
GRACE_SECONDS = 2  # from SIGTERM to SIGKILL
CHORES_SECONDS = 0.05  # a short command is over before tidying and new spares compete with it
MAX_RECORD_BYTES = 1 << 30


class Run:
    _jail: Jail
    _crew: Crew
    _record: Record
    _most_record_bytes: int

    def __init__(self, shared: Shared, order: Order, is_attached: bool) -> None:
        self.id = new_run_id()
        self.owner = order.caller.user.uid
        self.streams = Streams(is_attached, CanaryWatch(order.canaries.minted, self._note, plain_only=True))
        self._patterns = Patterns(shared.operator.settings.alerts)
        self.result = Result(id=self.id)
        self.refusal: str | None = None  # why it never started
        self.launched, self.ended = asyncio.Event(), asyncio.Event()
        self._shared, self._order = shared, order
        self._tools: Tools | None = None
        self._enclaves: Enclaves | None = None
        self._opening: asyncio.Task[Any] | None = None  # a long wait, which an end cuts short
        self._tenancy: Tenancy | None = None
        self._account: DailyAccount | None = None
        self._cause: Cause | None = None
        self._is_running = self._has_exited = False
        self._asked = self._began = time.monotonic()
        self._timers: list[asyncio.TimerHandle] = []

    async def live(self) -> None:
        async with AsyncExitStack() as undo:
            try:
                await self._live(undo)
            except Exception as error:
                if not isinstance(error, Refusal | OSError):
                    traceback.print_exc(file=sys.stderr)
                self._fail_outright(explain(error))
            finally:
                self.streams.finish()
                self.launched.set()
                self.ended.set()
                for timer in self._timers:
                    timer.cancel()
            await asyncio.sleep(0.001)  # the reply goes out first
            self._shared.workshop.stock_up()

    def end(self, reason: Reason, message: str, grace: float = 0) -> None:
        """The first cause is the one reported."""
        if self._has_exited and reason in ("stopped", "client-gone", "interrupted"):
            return
        self._cause = self._cause or self._blame(reason, message)
        if self._opening:
            self._opening.cancel()
        if self._is_running and grace:
            self._shared.workshop.errands.later(self._tell_init(Signal(int(signal.SIGTERM))))
            self._timers.append(asyncio.get_running_loop().call_later(grace, self._jail.process.kill))
        elif self._is_running:
            self._jail.process.kill()
        if self._enclaves:  # a frozen jail gets no grace
            self._enclaves.abandon()

    @property
    def record_bytes(self) -> int:
        return self._record.size if self.result.started else 0

    async def signal(self, number: signal.Signals) -> None:
        if self._is_running:
            self._note(Signalled(number.name))
            await self._tell_init(Signal(int(number)))

    async def _live(self, undo: AsyncExitStack) -> None:
        order, shared = self._order, self._shared
        shared.disk.check_room()
        self._most_record_bytes = min(MAX_RECORD_BYTES, shared.disk.room_for_a_record())
        if order.policy.lease:
            await self._take_lease(order.policy.lease, undo)
        try:
            async with asyncio.timeout(START_SECONDS):
                plan, audit = await self._prepare(undo)
        except TimeoutError:
            raise Refusal(f"the jail was not ready in {START_SECONDS} s; is a network filesystem hanging?") from None
        jail, launch = self._jail, replace(order.launch(plan), is_held=True)
        user, direct = order.caller.user, plan.direct + (self._tools.direct if self._tools else [])
        claim = staging.Claim(
            self.id, user, jail.uid, time.time_ns(), plan.staged, order.policy.stage, shared.socket, direct
        )
        if not self._tools and not self._cause:  # it mounts while the record is begun
            await self._tell_init(launch)
        claim_file = claim.write(jail.scratch)
        self._record = record = shared.store.create(self.owner, self.id)
        undo.callback(record.close)
        undo.push_async_callback(asyncio.to_thread, record.finish)  # after the reply, and before the claim goes
        record.companions += [claim_file, jail.scratch]
        record.listeners.append(shared.telemetry.watch(self.id, order.request.environment))
        record.add(order.first_event(self.id, jail.uid, launch, plan))
        self.result = record.result
        if order.policy.transcripts and order.policy.llm:
            os.link(f"{jail.scratch}/{TRANSCRIPTS}", f"{record.directory}/{TRANSCRIPTS}")

        writes, kept = await DirectWrites.of(launch.steps), [TRANSCRIPTS, *(tree.layer for tree in plan.staged)]
        shared.disk.add(allowance := Allowance(jail, order.disk_bytes, partial(self.end, "disk"), writes, kept))
        if self._tools and not self._cause:
            await self._open_tools(self._tools, plan)
            await self._tell_init(launch)  # only now, since servers may write to what it mounts
        async with publishing_commits(shared.workshop.errands, claim, jail.scratch, order.policy.live, jail.cgroup):
            exited = await self._run_command(launch)
            self._has_exited = True
        allowance.growth = max(allowance.growth, exited.written_bytes if exited else 0)  # others' deletions hide it
        self.streams.finish()
        if self._enclaves:
            self._enclaves.abandon()
        if self._tools:  # first, or a tool could come to run what the agent wrote
            await self._tools.close()
        # Calls still in flight get a few seconds to report their usage, while the changes are applied.
        await asyncio.gather(self._settle_changes(claim, allowance), self._crew.finish())
        record.charge_open_calls()
        if self._account:
            record.add(await self._account.close())
        used = Consumption(
            round(self._began - self._asked, 6), exited.cpu_seconds if exited else None, jail.cgroup.peak_memory()
        )
        record.end(conclude(order, self._cause, exited, jail.cgroup.limits_hit(), record.result, used))
        if audit:
            await self._export(audit[0])
        if self._tenancy:  # so that the caller's next run finds it free
            await self._tenancy.release()

    async def _take_lease(self, lease: Lease, undo: AsyncExitStack) -> None:
        """Before the workspace is looked at, so that a run which has waited sees the last holder's changes."""
        self._tenancy = Tenancy(self._shared.storage, lease, self.owner, self.id, partial(self.end, "lease-lost"))
        undo.push_async_callback(self._tenancy.release)  # the last thing undone, when no process is left
        if not self._cause:
            self._opening = asyncio.create_task(self._tenancy.take())
            await asyncio.wait([self._opening])
            if not self._opening.cancelled() and (why := self._opening.result()):
                self.end("skipped", why)
        if self._cause and self._cause.reason != "skipped":
            raise Refusal(self._cause.message)
        self._asked = self._began = time.monotonic()

    async def _settle_changes(self, claim: staging.Claim, allowance: Allowance) -> None:
        await self._shared.disk.settle(allowance)
        errands, record = self._shared.workshop.errands, self._record
        for outcome in await staging.settle(errands, claim, self._jail.scratch, record.directory):
            (self._note if isinstance(outcome, FilesChanged) else record.add)(outcome)  # `add` may use reserved room

    async def _prepare(self, undo: AsyncExitStack) -> tuple[Plan, list[int]]:
        """The plan takes longest, so the services get their orders while it is made."""
        order, workshop = self._order, self._shared.workshop
        self._jail = jail = await workshop.jails.take()
        undo.push_async_callback(jail.close)
        planner = await workshop.errands.spares.take()
        undo.push_async_callback(planner.close)
        plan_job = partial(order.plan_job, jail.uid, self._shared.own_paths, False)
        if not order.firewall.inspects:  # or else it needs the firewall's authority
            await planner.send(plan_job())
        self._crew = crew = Crew(workshop, undo, self._note_all, self._fail)
        sidecar = order.sidecar_listeners
        await jail.listen(order.policy.network.allow_host_ports, GH_SOCKET if order.gateway else None, sidecar)
        if order.enclaves:
            self._enclaves = Enclaves(self._shared, order.enclaves, order.daily, self._note_all, self._fail)
            undo.push_async_callback(self._enclaves.close)
        if order.gateway:
            self._tools = Tools(self._shared, order, jail, self._note_all, self._enclaves)
            undo.push_async_callback(self._tools.close)
        await crew.hire_auditor(jail, order)
        firewall = await crew.hire_firewall(jail, order)
        if order.policy.llm:
            if order.daily:
                self._account = await self._shared.budgets.open_account(order.daily, self.id, self._fail)
                undo.push_async_callback(self._account.close)
            fds = jail.listeners[:1] + jail.sidecar
            if order.policy.transcripts:  # it is linked into the record once there is one
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                fds.append(undo.enter_context(linux.closing(os.open(f"{jail.scratch}/{TRANSCRIPTS}", flags, 0o600))))
            proxy = crew.own(await workshop.llm_proxy(order.signs_for_aws))
            await crew.hire(proxy, PROXY_EVENTS, ServeModels(order.proxy, bool(order.daily)), fds, self._account)
        elif sidecar:
            crew.hire_proxy_when_asked(ServeModels(order.proxy, False), jail.listeners[:1] + jail.sidecar)
        crew.bound_buffers(jail, order.memory_bytes, partial(self.end, "memory"))
        jail.close_listeners()
        jail.cgroup.limit(order.memory_bytes, order.pids, order.policy.cpus)
        if order.firewall.inspects:
            await planner.send(plan_job((await firewall.wait_until_serving()).authority))
        plan, audit = await planner.receive(Plan)
        self._timers.append(asyncio.get_running_loop().call_later(CHORES_SECONDS, planner.kill))
        for fd in audit:
            undo.callback(os.close, fd)
        if self._tools:
            await self._tools.plan()
        await crew.wait_until_serving()
        return plan, audit

    async def _open_tools(self, tools: Tools, plan: Plan) -> None:
        """Once there is a record, for what the servers do as they start. It may take minutes, so it can be ended."""
        self._opening = asyncio.create_task(tools.open(self._crew, plan, self._record.directory))
        await asyncio.wait([self._opening])
        if not self._opening.cancelled() and (error := self._opening.exception()):
            self._fail(explain(error))

    async def _run_command(self, launch: Launch) -> Exited | None:
        """Returns when no process of the jail is left that could write. None if init gave no status."""
        init, loop, timeout = self._jail.process, asyncio.get_running_loop(), self._order.timeout
        if self._cause:
            return None
        message = f"the run reached its time limit of {timeout}; raise it with --timeout"
        grace = self._order.timeout_grace or GRACE_SECONDS
        self._timers.append(loop.call_later(timeout.seconds, self.end, "timeout", message, grace))
        self._timers.append(loop.call_later(CHORES_SECONDS, self._shared.workshop.stock_up))
        try:
            self._is_running = True
            await self._tell_init(Ready())
            started, fds = await init.receive(Started)
            self.streams.connect(dict(zip(started.streams, fds, strict=True)), 0 in launch.stdio.terminal)
            for path, reason in started.omitted.items():
                self._note(MountOmitted(path, reason))
            self._began = time.monotonic()
            self.launched.set()
            exited: Exited = (await init.receive(Exited))[0]
            return exited
        except Refusal as error:
            if not isinstance(error, Died):
                self.end("failed", str(error))
            await init.close()
            return None
        finally:
            self._is_running = False
            for timer in self._timers:
                timer.cancel()

    async def _tell_init(self, message: Message) -> None:
        """If it is gone, its last words or its silence are read later."""
        with suppress(Died, OSError):
            await self._jail.process.send(message)

    async def _export(self, directory: int) -> None:
        async with AsyncExitStack() as opened:
            names = [name for name in RECORD_FILES if os.path.exists(f"{self._record.directory}/{name}")]
            paths = (f"{self._record.directory}/{name}" for name in names)
            files = [opened.enter_context(linux.closing(os.open(path, os.O_RDONLY))) for path in paths]
            job = Export(self._order.caller.user, self._order.request.umask, names, self._order.behind_sudo)
            await self._shared.workshop.errands.run(job, Ready, [directory, *files])

    def _note(self, event: Event) -> None:
        self._note_all([(datetime.now(UTC), event)])

    def _note_all(self, events: list[tuple[datetime, Event]]) -> None:
        try:
            self._record.extend(events + [(datetime.now(UTC), alert) for alert in self._patterns.alerts_in(events)])
        except OSError as error:
            self.end("disk", f"cannot write the record: {explain(error)}")
        if self._record.size > (most := self._most_record_bytes):
            limit = f"{most >> 30} GiB" if most == MAX_RECORD_BYTES else f"{most >> 20} MiB, its share of the free disk"
            self.end("record-full", f"the run's record reached its limit of {limit}")

    def _fail(self, message: str) -> None:
        self.end("failed", message)

    def _blame(self, reason: Reason, message: str) -> Cause:
        """Any part can be the first to fail on a full disk."""
        if reason == "failed" and self._shared.disk.is_full():
            return Cause("disk", f"{self._shared.disk.full_message} ({message})")
        return Cause(reason, message)

    def _fail_outright(self, message: str) -> None:
        if self.result.started is None:
            self.refusal = message
            return
        reason, message = self._blame("failed", message)
        with suppress(OSError):
            self._record.charge_open_calls()
        with suppress(OSError):
            self._record.end(RunEnded(reason, EXIT_FAILED, message))
