"""A run's tools, as the daemon sees them: it starts the gateway, and confines each job that the gateway asks for."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from sandboxd import linux
from sandboxd.errors import EXIT_FAILED, Refusal
from sandboxd.jail.plan import RESULTS_LAYER, Plan
from sandboxd.jail.protocol import Aside, Copy, Exited
from sandboxd.jail.steps import Bind
from sandboxd.jail.sweeping import DirectTree
from sandboxd.policy.toolbox import about
from sandboxd.processes.channel import Message, Ready, encode
from sandboxd.processes.children import Child
from sandboxd.record_files import PROPOSALS
from sandboxd.records.durability import sync_paths
from sandboxd.runs.crew import Crew
from sandboxd.runs.enclaves import Enclaves
from sandboxd.runs.order import Order
from sandboxd.runs.parts import Jail
from sandboxd.runs.service import GATEWAY_EVENTS, Note, Service
from sandboxd.runs.shared import Shared
from sandboxd.runs.tool_jail import ToolJail
from sandboxd.runs.tool_order import ANY_UID, Tool
from sandboxd.workers.tool_errands import CheckLinks, FindStart, MakeCopy, Start
from sandboxd.workers.tooling import Ask, Handed, JobEnded, KeepResult, Reply, ServeTools, StartJob, StopJob


async def plan_tools(shared: Shared, order: Order) -> dict[str, Tool]:
    plans: dict[bytes, Plan] = {}
    tools = {}
    for key, each in order.tools.items():
        if (alike := encode(job := each.plan_job(ANY_UID, shared.own_paths, is_dry_run=True))) not in plans:
            with about(key):
                plans[alike] = (await shared.workshop.errands.run(job, Plan))[0]
        tools[key] = Tool(each, plans[alike])
    return tools


class Tools:
    requests = StartJob | StopJob | KeepResult | Ask

    def __init__(self, shared: Shared, order: Order, agents: Jail, note: Note, enclaves: Enclaves | None) -> None:
        assert order.gateway
        self._enclaves, self._freezer = enclaves, enclaves.freezer if enclaves else None
        self._shared, self._order, self._policy, self._note = shared, order, order.gateway, note
        self._agents, self._scratch = agents, agents.scratch
        self._handed = [os.dup(agents.listeners[1]), agents.listeners.pop()]
        self._tools: dict[str, Tool] = {}
        self._gateway: Service | None = None
        self._jails: dict[int, ToolJail] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        # Whatever the gateway asks, and however slowly ended jails are torn down.
        servers = sum(bool(server.job) for server in self._policy.servers)
        self._room = asyncio.Semaphore(servers + self._policy.scripts_at_once)

    async def plan(self) -> None:
        self._tools = await plan_tools(self._shared, self._order)

    @property
    def direct(self) -> list[DirectTree]:
        return [tree for tool in self._tools.values() for tree in tool.plan.direct]

    async def open(self, crew: Crew, plan: Plan, record: str) -> None:
        """Returns when the required servers are up."""
        direct = [step.source for step in plan.steps if isinstance(step, Bind) and step.writable]
        if direct and any(not tool.order.job.image for tool in self._tools.values()):
            await self._shared.workshop.errands.run(CheckLinks(self._order.caller.user, direct), Ready)
        seeing = [tool for tool in self._tools.values() if tool.order.targets or not tool.order.job.image]
        if self._order.policy.live and seeing:
            copy = await self._copy(plan.workspace)
            for tool in seeing:
                tool.copy = copy
        orders = ServeTools(self._policy)
        if outputs := self._order.outputs:
            self._handed.append(os.open(f"{record}/{PROPOSALS}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
            await asyncio.to_thread(sync_paths, record)
            start = await self._shared.workshop.errands.run(FindStart(self._order.caller.user, plan.workspace), Start)
            orders = ServeTools(self._policy, outputs.briefing, start[0].commit)
        orders = replace(orders, enclaves=tuple(each.kind for each in self._order.policy.enclaves))
        if self._enclaves:
            await self._enclaves.open(self._agents, plan, record)
        process = crew.own(await self._shared.workshop.gateway(bool(outputs)))
        self._gateway = await crew.hire(process, GATEWAY_EVENTS, orders, self._handed, self)
        self._close_handed()
        await self._gateway.wait_until_serving()
        # A pull runs the caller's credential helpers, outside any jail, so none may start beside an agent that writes.
        if self._order.writes_directly:
            await asyncio.gather(*(jail.has_image.wait() for jail in self._jails.values()))
            for tool in self._tools.values():
                tool.may_pull = False

    async def close(self) -> None:
        """Returns when no tool is running, and all is on record."""
        self._close_handed()
        if self._gateway:
            await self._gateway.finish()
        for jail in self._jails.values():
            jail.stop()
        await asyncio.gather(*self._tasks)

    def handle(self, message: StartJob | StopJob | KeepResult | Ask, gateway: Child) -> None:
        if isinstance(message, Ask):
            if not self._enclaves:
                raise Refusal("it asked for an enclave that the policy does not describe")
            self._enclaves.take(message.kind, message.arguments, lambda text: _tell(gateway, Reply(text)))
            return
        if isinstance(message, StopJob):
            if jail := self._jails.get(message.number):
                jail.stop()
            return
        if isinstance(message, KeepResult):
            work = self._keep(message, gateway)
        elif self._order.outputs and (command := self._order.outputs.commands.get(message.job)):
            work = self._run_aside(message.number, command, gateway)
        elif message.job in self._tools and message.number not in self._jails:
            self._jails[message.number] = ToolJail(self._shared, self._tools[message.job], self._note, self._freezer)
            work = self._host(message.number, gateway)
        else:
            raise Refusal("it asked for a job that the policy does not describe")
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _host(self, number: int, gateway: Child) -> None:
        async def report(exited: Exited) -> None:
            await _tell(gateway, JobEnded(number, exited.status, exited.problem))

        try:
            async with self._room:
                await self._jails[number].live(lambda fds: _tell(gateway, Handed(number), fds), report)
        finally:
            del self._jails[number]

    async def _run_aside(self, number: int, command: list[str], gateway: Child) -> None:
        """In the agent's jail. Its status comes at the end of its standard error, and is only the agent's word."""
        stdin, stdout, stderr = pipes = [os.pipe() for _ in range(3)]
        for reading, _ in pipes:
            os.fchown(reading, self._agents.uid, self._agents.uid)  # or /dev/stdin would not open
        reporting = ["bash", "-c", r'"$@"; printf "\0status\0%d" $? >&2', "aside", *command]
        await _tell(self._agents.process, Aside(reporting), [stdin[0], stdout[1], stderr[1]])
        await _tell(gateway, Handed(number), [stdin[1], stdout[0], stderr[0]])
        await _tell(gateway, JobEnded(number, 0))

    async def _keep(self, asked: KeepResult, gateway: Child) -> None:
        path = f"{self._scratch}/{RESULTS_LAYER}/{asked.number}.{asked.suffix}"
        try:
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        except OSError as error:
            return await _tell(gateway, JobEnded(asked.number, EXIT_FAILED, f"no file could be made: {error.strerror}"))
        return await _tell(gateway, Handed(asked.number), [file])

    async def _copy(self, workspace: str) -> Copy:
        """A staged workspace needs none: the host's own stays as it was until the run ends."""
        caller = self._order.caller.user
        os.mkdir(copy := f"{self._scratch}/workspace", 0o700)
        os.chown(copy, caller.uid, caller.gid)
        with linux.closing(os.open(copy, os.O_RDONLY | os.O_DIRECTORY)) as directory:
            await self._shared.workshop.errands.run(MakeCopy(caller, workspace), Ready, [directory])
        return Copy(workspace, copy)

    def _close_handed(self) -> None:
        while self._handed:
            os.close(self._handed.pop())


async def _tell(process: Child, message: Message, fds: Sequence[int] = ()) -> None:
    """The descriptors are given away."""
    try:
        with suppress(Refusal, OSError):  # its own watch reports its death
            await process.send(message, fds)
    finally:
        for fd in fds:
            os.close(fd)
