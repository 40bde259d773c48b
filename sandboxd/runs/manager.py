"""A daemon's runs. Every method takes the caller, and knows of no run that is not theirs."""

import asyncio
import dataclasses
import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, BinaryIO

from msgspec import Struct

from sandboxd import linux
from sandboxd.errors import NotFound, Refusal, explain
from sandboxd.jail.plan import Plan
from sandboxd.jail.steps import Step
from sandboxd.policy import github
from sandboxd.policy.domains import ecosystems
from sandboxd.policy.environment import DEFAULT_PATH
from sandboxd.policy.model import Registry, RunRequest, convert, plain
from sandboxd.policy.operator import Operator
from sandboxd.policy.registries import families_in
from sandboxd.processes.uids import RESERVED
from sandboxd.record_files import PROPOSALS
from sandboxd.records.events import Reason
from sandboxd.records.result import BitBalance, Result
from sandboxd.runs import staging
from sandboxd.runs.history import History
from sandboxd.runs.housekeeping import Housekeeping
from sandboxd.runs.jail_order import Caller
from sandboxd.runs.order import Order
from sandboxd.runs.run import GRACE_SECONDS, Run
from sandboxd.runs.shared import Shared
from sandboxd.runs.state import try_lock
from sandboxd.runs.tools import plan_tools
from sandboxd.workers.errands import Learn, Learnt
from sandboxd.workers.tool_errands import Find, Found

MAX_RUNS = 512
MAX_RUNS_PER_CALLER = 256
UNREAD_OUTPUT_SECONDS = 60  # how long an ended run's output waits for a client


class NoSuchRun(NotFound):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"you have no run {run_id[:40]!r}; `sandboxd ps --all` lists yours")


class WrongState(Refusal):
    pass


class Elsewhere(WrongState):
    def __init__(self, socket: str) -> None:
        super().__init__("another daemon has this run")
        self.socket = socket


class Busy(Refusal):
    pass


class DryRun(Struct):
    policy: dict[str, Any]
    cwd: str
    steps: list[Step]
    variables: list[str]
    withheld_variables: list[str]
    notes: list[str]


class Runs:
    def __init__(self, shared: Shared, state: str) -> None:
        self.shared, self._state, self.store = shared, state, shared.store
        self._live: dict[asyncio.Task[None], Run] = {}
        self._known: dict[str, Run] = {}
        self._is_closing = False
        self._registries: dict[str, Registry] = {}
        self._housekeeping = Housekeeping(state, shared.operator.settings.retention)
        self.history = History(shared.store, shared.storage, self._live.values)

    async def order(self, caller: Caller, request: RunRequest) -> Order:
        """The machine's registries stand in for those that a client does not give, and are what a ceiling means."""
        operator = self.shared.operator
        policy = request.policy
        tools = (*policy.mcp_servers.values(), *policy.mcp_scripts.values())
        networks = [policy.network, operator.settings.defaults.network, *(each.network for each in tools)]
        wanted = families_in(*(rules for each in networks for rules in (each.allowed, each.blocked)))
        bounding = families_in(operator.settings.ceiling.network.allowed or [])
        for family in (wanted - request.registries.keys()) | bounding:
            if family not in self._registries:
                learnt: Learnt = (await self.shared.workshop.errands.run(Learn(family), Learnt))[0]
                self._registries[family] = convert({"hosts": learnt.hosts, "mirrors": learnt.mirrors}, Registry)
        known = {family: self._registries[family] for family in (wanted | bounding) & self._registries.keys()}
        has_binary = False
        if policy.tools.github and policy.tools.github.mode == "local":
            search = Find(caller.user, github.BINARY, request.environment.get("PATH", DEFAULT_PATH))
            has_binary = (await self.shared.workshop.errands.run(search, Found))[0].exists
        return Order(caller, request, operator, known, has_binary)

    def ecosystems(self) -> dict[str, list[str]]:
        return ecosystems(plain(self.shared.operator.settings.ecosystems), {})

    async def bit_balances(self, caller: Caller) -> list[BitBalance]:
        owner = self.shared.storage.owner(caller.user.uid)
        return await self.shared.budgets.ask_about_bits(lambda bits: bits.balances(owner))

    def start(self, order: Order, is_attached: bool) -> Run:
        if self._is_closing:
            raise Busy("the daemon is stopping")
        uid = order.caller.user.uid
        most, line = self.shared.operator.quota(uid, "runs")
        if most is not None and most <= sum(run.owner == uid and not run.ended.is_set() for run in self._live.values()):
            raise Busy(f"you have as many runs at once as the operator allows, at {line}")
        callers = sum(run.owner == uid for run in self._live.values())
        if len(self._live) >= MAX_RUNS or callers >= MAX_RUNS_PER_CALLER:
            raise Busy(f"too many runs at once: {MAX_RUNS_PER_CALLER} for a caller, and {MAX_RUNS} in all")
        run = Run(self.shared, order, is_attached)
        task = asyncio.create_task(run.live())
        self._live[task] = self._known[run.id] = run
        task.add_done_callback(self._retire)
        return run

    def _retire(self, task: asyncio.Task[None]) -> None:
        run = self._live.pop(task)
        self._housekeeping.count(run.record_bytes)
        wait = 0 if run.streams.is_attached or run.refusal else UNREAD_OUTPUT_SECONDS
        asyncio.get_running_loop().call_later(wait, self._known.pop, run.id)

    def count_refusal(self) -> None:
        self.shared.telemetry.count_refusal()

    async def dry_run(self, caller: Caller, request: RunRequest) -> DryRun:
        order = await self.order(caller, request)
        job = order.plan_job(RESERVED[0], self.shared.own_paths, is_dry_run=True)
        plan: Plan = (await self.shared.workshop.errands.run(job, Plan))[0]
        await plan_tools(self.shared, order)
        started = order.first_event("", RESERVED[0], order.launch(plan), plan)
        steps = [*plan.steps, *plan.veil]
        return DryRun(
            plain(started.policy), plan.cwd, steps, started.variables, started.withheld_variables, started.notes
        )

    def find(self, caller: Caller, run_id: str) -> Run | None:
        """The run, if this daemon still holds it; None if it is over."""
        if (run := self._known.get(run_id)) and run.owner == caller.user.uid:
            return run
        self.describe(caller, run_id)
        for claim in self._claims(caller):
            if claim.run_id == run_id and claim.socket != self.shared.socket:
                raise Elsewhere(claim.socket)
        return None

    def describe(self, caller: Caller, run_id: str) -> Result:
        if (run := self._known.get(run_id)) and run.owner == caller.user.uid and not run.ended.is_set():
            return run.result
        if result := self.shared.store.read(caller.user.uid, run_id):
            return result
        raise NoSuchRun(run_id)

    def listing(self, caller: Caller, ended_too: bool, before: str | None, limit: int) -> list[Result]:
        running = sorted((claim.run_id for claim in self._claims(caller)), reverse=True)
        found: list[Result] = []
        for run_id in self.shared.store.ids(caller.user.uid) if ended_too else running:
            if len(found) == limit:
                break
            if before is None or run_id < before:
                try:
                    result = self.describe(caller, run_id)
                except NoSuchRun:
                    continue
                if ended_too or result.state == "running":
                    found.append(result)
        return found

    def record_file(self, caller: Caller, run_id: str, name: str) -> str:
        self.describe(caller, run_id)
        if not os.path.exists(path := f"{self.shared.store.directory(caller.user.uid, run_id)}/{name}"):
            wanted = "safe-outputs" if name == PROPOSALS else "--transcripts"
            raise WrongState(f"run {run_id} has no {name}; it was not started with {wanted}")
        return path

    async def diff(self, caller: Caller, run_id: str) -> BinaryIO:
        """A nameless file that holds the waiting changes as a diff."""
        with self._waiting(caller, run_id, must_be_whole=True) as (claim, kept), ExitStack() as undo:
            file = undo.enter_context(tempfile.TemporaryFile(dir=kept))
            await staging.write_diff(self.shared.workshop.errands, claim, kept, file.fileno())
            file.seek(0)
            undo.pop_all()
            return file

    @contextmanager
    def _waiting(self, caller: Caller, run_id: str, must_be_whole: bool) -> Iterator[tuple[staging.Claim, str]]:
        """The changes that an ended run left, and their directory, locked."""
        if self.describe(caller, run_id).state == "running":
            raise WrongState(f"run {run_id} has not ended")
        kept = f"{self.shared.store.directory(caller.user.uid, run_id)}/{staging.KEPT}"
        if not (claim := staging.Claim.read(kept)):
            raise WrongState(f"run {run_id} has no changes waiting")
        if must_be_whole and any(staging.is_partly_applied(kept, tree) for tree in claim.trees):
            raise WrongState(f"the changes of run {run_id} are partly applied; finish with `sandboxd apply`")
        if (lock := try_lock(kept)) is None:
            raise WrongState(f"the changes of run {run_id} are in use; try again")
        with linux.closing(lock):
            yield claim, kept

    async def decide(self, caller: Caller, run_id: str, apply: bool, force: bool = False) -> Result:
        """Apply or discard the changes that an ended run left waiting."""
        with self._waiting(caller, run_id, must_be_whole=not apply) as (claim, kept):
            record = await asyncio.to_thread(self.store.reopen, claim.caller.uid, claim.run_id)
            with closing(record):
                await staging.decide(self.shared.workshop.errands, claim, kept, record, apply, force)
                return record.result

    def end_all(self, message: str, reason: Reason = "failed") -> None:
        for run in self._live.values():
            run.end(reason, message)

    def not_ready(self) -> str | None:
        """Why no run would be taken now."""
        try:
            self.shared.disk.check_room()
        except (Refusal, OSError) as error:
            return explain(error)
        return "the daemon is stopping" if self._is_closing else None

    def obey(self, operator: Operator) -> None:
        """From the next run on."""
        self.shared = dataclasses.replace(self.shared, operator=operator)
        self._registries.clear()
        self._housekeeping.obey(operator.settings.retention)

    async def close(self, patience: float = 0) -> None:
        """Takes no more runs, and ends those that outlast this many seconds. A second call can cut the wait short."""
        self._is_closing = True
        self._housekeeping.close()
        if self._live and patience:
            await asyncio.wait(self._live, timeout=patience)
        for run in self._live.values():
            run.end("interrupted", "the daemon was stopped", GRACE_SECONDS)
        if self._live:
            await asyncio.wait(self._live)
        await self.history.close()

    def _claims(self, caller: Caller) -> Iterator[staging.Claim]:
        """Of the caller's runs under any daemon that shares this state directory."""
        for scratch in glob.glob(f"{glob.escape(self._state)}/daemons/*/*/"):
            if (claim := staging.Claim.read(scratch)) and claim.caller.uid == caller.user.uid:
                yield claim
