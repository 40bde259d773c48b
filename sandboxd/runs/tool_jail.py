"""One life of a server, or one call of a script: a jail or a container, with a firewall of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import datetime

from msgspec.structs import asdict, replace

from firewall.alerts import Alert
from sandboxd.errors import EXIT_FAILED, explain
from sandboxd.jail.plan import Plan
from sandboxd.jail.protocol import Exited, Started
from sandboxd.records.events import Event
from sandboxd.runs.crew import Crew
from sandboxd.runs.direct_writes import DirectWrites
from sandboxd.runs.disk import Allowance
from sandboxd.runs.freezer import Freezer
from sandboxd.runs.parts import Jail
from sandboxd.runs.service import Note
from sandboxd.runs.shared import Shared
from sandboxd.runs.tool_container import run_container
from sandboxd.runs.tool_order import HandOver, Tool


class ToolJail:
    def __init__(self, shared: Shared, tool: Tool, note: Note, freezer: Freezer | None) -> None:
        self._freezer = freezer
        self._shared, self._tool, self._order, self._note = shared, tool, tool.order, note
        self.has_image = asyncio.Event()  # or needs none, or has given up
        self._masks = tool.order.masks
        self._problem: str | None = None
        self._working: asyncio.Task[Exited] | None = None

    def stop(self, problem: str = "it was stopped") -> None:
        if not self._problem:
            self._problem = problem
            if self._working:
                self._working.cancel()

    async def live(self, hand_over: HandOver, report: Callable[[Exited], Awaitable[None]]) -> None:
        """`hand_over` gets the three streams. Its end is reported first, and then it is torn down."""
        async with AsyncExitStack() as undo:
            if not self._problem:
                self._working = working = asyncio.create_task(self._work(undo, hand_over))
                await asyncio.wait([working])
                if not working.cancelled() and (error := working.exception()):
                    self.stop(explain(error))
            self.has_image.set()
            await report(Exited(EXIT_FAILED, self._problem) if self._problem else working.result())
        self._shared.workshop.stock_up()

    async def _work(self, undo: AsyncExitStack, hand_over: HandOver) -> Exited:
        workshop = self._shared.workshop
        jail = await workshop.jails.take()
        undo.push_async_callback(jail.close)
        crew = Crew(workshop, undo, self._note_as_its_own, self.stop)
        direct = await DirectWrites.of(self._tool.plan.steps)
        self._shared.disk.add(allowance := Allowance(jail, self._order.disk_bytes, self.stop, direct))
        undo.push_async_callback(self._shared.disk.settle, allowance)
        if self._order.job.image:
            helper = await workshop.errands.spares.take()
            return await run_container(self._tool, helper, undo, jail, crew, hand_over, self.has_image, self._freezer)
        self.has_image.set()
        return await self._in_the_jail(undo, jail, crew, hand_over)

    async def _in_the_jail(self, undo: AsyncExitStack, jail: Jail, crew: Crew, hand_over: HandOver) -> Exited:
        order, shared, plan = self._order, self._shared, self._tool.plan_for(jail.uid)
        await jail.listen(order.policy.network.allow_host_ports)
        await crew.hire_auditor(jail, order)
        firewall = await crew.hire_firewall(jail, order)
        undo.push_async_callback(jail.process.close)  # before the services go
        crew.bound_buffers(jail, order.memory_bytes)
        jail.close_listeners()
        jail.cgroup.limit(order.memory_bytes, order.pids, order.policy.cpus)
        await crew.wait_until_serving()
        if authority := (await firewall.wait_until_serving()).authority:  # then no jail can have changed the host
            job = order.plan_job(jail.uid, shared.own_paths, True, authority)
            plan = (await shared.workshop.errands.run(job, Plan))[0]
        if self._freezer:
            await self._freezer.add(jail.cgroup)
        await jail.process.send(replace(order.launch(plan), copy=self._tool.copy))
        await hand_over((await jail.process.receive(Started))[1])
        exited: Exited = (await jail.process.receive(Exited))[0]
        if exited.status and (limits := jail.cgroup.limits_hit()):
            return Exited(exited.status, f"it reached the run's {limits[0]} limit; raise it with --{limits[0]}")
        return replace(exited, problem=exited.problem and exited.problem.replace("--mount", "`mounts:`"))

    def _note_as_its_own(self, events: list[tuple[datetime, Event]]) -> None:
        self._note([(time, self._as_its_own(event)) for time, event in events])

    def _as_its_own(self, event: Event) -> Event:
        """A tool can put its secret in a URL, or in a name that it looks up."""
        texts = {name: value for name, value in asdict(event).items() if isinstance(value, str)}
        masked = {name: self._masks.text(text) for name, text in texts.items()}
        return replace(event, **masked, **({} if isinstance(event, Alert) else {"tool": self._order.key}))
