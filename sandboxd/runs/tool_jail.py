"""One life of a server, or one call of a script: a jail or a container, with a firewall of its own."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import asdict, replace

from firewall.alerts import Alert
from sandboxd import linux
from sandboxd.errors import EXIT_FAILED, Refusal, explain
from sandboxd.jail.plan import Plan
from sandboxd.jail.protocol import Copy, Exited, Furnish, Started
from sandboxd.jail.steps import Bind, Cover, Overlay, Scratch
from sandboxd.processes.channel import Ready
from sandboxd.processes.children import Child
from sandboxd.processes.privileges import User
from sandboxd.records.events import Event
from sandboxd.runs.crew import Crew
from sandboxd.runs.disk import Allowance
from sandboxd.runs.parts import Jail
from sandboxd.runs.service import Note
from sandboxd.runs.shared import Shared
from sandboxd.runs.tool_order import ToolOrder
from sandboxd.workers.tooling import STREAMS, RunContainer, Waiting

ANY_UID = 4_294_967_291  # stands for a jail's in a plan that many will use
REMOVAL_SECONDS = 10
_DOCKERS_VARIABLES = ("DOCKER_HOST", "DOCKER_CONFIG", "HOME", "PATH")

HandOver = Callable[[list[int]], Awaitable[None]]


@dataclass
class Tool:
    """The plan is made before the agent starts, so no link of the agent's can steer it."""

    order: ToolOrder
    plan: Plan
    copy: Copy | None = None
    may_pull: bool = True

    def plan_for(self, uid: int) -> Plan:
        def own(text: str | None) -> str | None:
            return text and text.replace(str(ANY_UID), str(uid))

        steps = [
            replace(step, patches=[replace(patch, text=own(patch.text)) for patch in step.patches])
            if isinstance(step, Overlay | Cover | Scratch)
            else step
            for step in self.plan.steps
        ]
        return replace(self.plan, steps=steps)


class ToolJail:
    def __init__(self, shared: Shared, tool: Tool, note: Note) -> None:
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
        self._shared.disk.add(allowance := Allowance(jail, self._order.disk_bytes, self.stop))
        undo.push_async_callback(self._shared.disk.settle, allowance)
        if self._order.job.image:
            return await self._in_a_container(undo, jail, crew, hand_over)
        self.has_image.set()
        return await self._in_the_jail(undo, jail, crew, hand_over)

    async def _in_the_jail(self, undo: AsyncExitStack, jail: Jail, crew: Crew, hand_over: HandOver) -> Exited:
        order, shared, plan = self._order, self._shared, self._tool.plan_for(jail.uid)
        await jail.listen(order.policy.network.allow_host_ports)
        await crew.hire_auditor(jail, order)
        firewall = await crew.hire_firewall(jail, order)
        undo.push_async_callback(jail.process.close)  # before the services go
        jail.close_listeners()
        jail.cgroup.limit(order.memory_bytes, order.pids, order.policy.cpus)
        await crew.wait_until_serving()
        if authority := (await firewall.wait_until_serving()).authority:  # then no jail can have changed the host
            plan = (
                await shared.workshop.errands.run(order.plan_job(jail.uid, shared.own_paths, True, authority), Plan)
            )[0]
        await jail.process.send(replace(order.launch(plan), copy=self._tool.copy))
        await hand_over((await jail.process.receive(Started))[1])
        exited: Exited = (await jail.process.receive(Exited))[0]
        if exited.status and (limits := jail.cgroup.limits_hit()):
            return Exited(exited.status, f"it reached the run's {limits[0]} limit; raise it with --{limits[0]}")
        return replace(exited, problem=exited.problem and exited.problem.replace("--mount", "`mounts:`"))

    async def _in_a_container(self, undo: AsyncExitStack, jail: Jail, crew: Crew, hand_over: HandOver) -> Exited:
        order, plan = self._order, self._tool.plan
        os.mkdir(gate := f"{jail.scratch}/gate", 0o755)
        helper = await self._shared.workshop.errands.spares.take()
        undo.push_async_callback(_dismiss, helper)
        await helper.send(self._container(jail.uid, gate))
        pid = (await helper.receive(Waiting))[0].pid
        self.has_image.set()
        process, *namespaces = _namespaces_of(pid, jail.uid, undo)
        ports = sorted(set(order.policy.network.allow_host_ports))
        furnish = Furnish(order.caller.user, plan.steps, self._tool.copy, order.targets, ports)
        await jail.furnish(furnish, namespaces)
        await crew.hire_firewall(jail, order)
        undo.callback(_kill, process)  # before its firewall goes
        jail.close_listeners()
        await crew.wait_until_serving()
        async with AsyncExitStack() as held:  # so that each pipe has both ends for as long as the container lives
            ends = [
                [os.open(f"{gate}/{name}", mode | os.O_NONBLOCK) for mode in (os.O_RDONLY, os.O_WRONLY)]
                for name in STREAMS
            ]
            for fd in (ends[0][0], ends[1][1], ends[2][1]):
                held.callback(os.close, fd)
            await hand_over([ends[0][1], ends[1][0], ends[2][0]])
            exited: Exited = (await helper.receive(Exited))[0]
        return Exited(exited.status)

    def _container(self, uid: int, gate: str) -> RunContainer:
        order, job = self._order, self._order.job
        assert job.image
        files = {step.at for step in self._tool.plan.steps if isinstance(step, Bind) and not step.is_directory}
        # Nothing of the caller's may steer root to another engine, or to a program that holds credentials.
        user, callers = (User(0, 0), {}) if order.is_vouched_for else (order.caller.user, order.request.environment)
        daemons = {name: os.environ[name] for name in ("DOCKER_HOST", "PATH") if name in os.environ}
        return RunContainer(
            user=user,
            settings=daemons | {name: callers[name] for name in _DOCKERS_VARIABLES if callers.get(name)},
            image=job.image,
            may_pull=self._tool.may_pull,
            entrypoint=job.entrypoint,
            command=job.command,
            environment=job.env,
            uid=uid,
            gate=gate,
            mountpoints={at: shown not in files for shown, at in order.targets.items()},
            memory_bytes=order.memory_bytes,
            pids=order.pids,
            cpus=order.policy.cpus,
        )

    def _note_as_its_own(self, events: list[tuple[datetime, Event]]) -> None:
        self._note([(time, self._as_its_own(event)) for time, event in events])

    def _as_its_own(self, event: Event) -> Event:
        """A tool can put its secret in a URL, or in a name that it looks up."""
        texts = {name: value for name, value in asdict(event).items() if isinstance(value, str)}
        masked = {name: self._masks.text(text) for name, text in texts.items()}
        return replace(event, **masked, **({} if isinstance(event, Alert) else {"tool": self._order.key}))


def _namespaces_of(pid: int, uid: int, undo: AsyncExitStack) -> list[int]:
    """The process, then its network and mount namespaces. Only a real engine could have given it this jail's uid."""
    with suppress(OSError, OverflowError):
        process = undo.enter_context(linux.closing(os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)))
        with open(os.open("status", os.O_RDONLY, dir_fd=process), "rb") as status:
            is_ours = b"\nUid:" + b"\t%d" % uid * 4 + b"\n" in status.read()
        found = {kind: os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=process) for kind in ("net", "mnt")}
        for kind, fd in found.items():
            undo.callback(os.close, fd)
            is_ours &= not os.path.samestat(os.fstat(fd), os.stat(f"/proc/self/ns/{kind}"))
        if is_ours:
            return [process, *found.values()]
    raise Refusal("its container cannot be confined; the engine must run as root on this machine, without userns-remap")


def _kill(process: int) -> None:
    with suppress(ProcessLookupError):
        signal.pidfd_send_signal(process, signal.SIGKILL)


async def _dismiss(helper: Child) -> None:
    """It answers once its container is removed."""
    helper.dismiss()
    with suppress(Refusal, TimeoutError):
        async with asyncio.timeout(REMOVAL_SECONDS):
            while not isinstance((await helper.receive(Waiting | Exited | Ready))[0], Ready):
                pass
    await helper.close()
