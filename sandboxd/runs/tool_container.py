"""A server in a container: a helper has the engine start it, and the daemon then confines it as it would a jail."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, suppress

from sandboxd import linux
from sandboxd.errors import Refusal
from sandboxd.jail import cgroups, veil
from sandboxd.jail.protocol import Exited, Furnish
from sandboxd.jail.steps import Bind
from sandboxd.processes.channel import Ready
from sandboxd.processes.children import Child
from sandboxd.processes.privileges import User
from sandboxd.runs.crew import Crew
from sandboxd.runs.freezer import Freezer
from sandboxd.runs.parts import Jail
from sandboxd.runs.tool_order import HandOver, Tool
from sandboxd.workers.tooling import STREAMS, RunContainer, Waiting

REMOVAL_SECONDS = 10
_DOCKERS_VARIABLES = ("DOCKER_HOST", "DOCKER_CONFIG", "HOME", "PATH")


async def run_container(
    tool: Tool,
    helper: Child,
    undo: AsyncExitStack,
    jail: Jail,
    crew: Crew,
    hand_over: HandOver,
    has_image: asyncio.Event,
    freezer: Freezer | None,
) -> Exited:
    """It takes `helper` over. The jail lends its uid and its scratch space."""
    undo.push_async_callback(_dismiss, helper)
    order, plan = tool.order, tool.plan
    os.mkdir(gate := f"{jail.scratch}/gate", 0o755)
    await helper.send(_describe(tool, jail.uid, gate))
    pid = (await helper.receive(Waiting))[0].pid
    has_image.set()
    process, *namespaces = _namespaces_of(pid, jail.uid, undo)
    ports = sorted(set(order.policy.network.allow_host_ports))
    covers, covered = veil.staged(plan.veil)
    furnish = Furnish(order.caller.user, [*plan.steps, *covers], tool.copy, order.targets | covered, ports)
    await jail.furnish(furnish, namespaces)
    await crew.hire_firewall(jail, order)
    undo.callback(_kill, process)  # before its firewall goes
    crew.bound_buffers(jail, order.memory_bytes)
    jail.close_listeners()
    await crew.wait_until_serving()
    await _take_hold(pid, jail, freezer, undo)
    async with AsyncExitStack() as held:  # so that each pipe has both ends for as long as the container lives
        ends = [
            [os.open(f"{gate}/{name}", mode | os.O_NONBLOCK) for mode in (os.O_RDONLY, os.O_WRONLY)] for name in STREAMS
        ]
        for fd in (ends[0][0], ends[1][1], ends[2][1]):
            held.callback(os.close, fd)
        await hand_over([ends[0][1], ends[1][0], ends[2][0]])
        exited: Exited = (await helper.receive(Exited))[0]
    return Exited(exited.status)


def _describe(tool: Tool, uid: int, gate: str) -> RunContainer:
    order, job = tool.order, tool.order.job
    assert job.image
    files = {step.at for step in tool.plan.steps if isinstance(step, Bind) and not step.is_directory}
    # Nothing of the caller's may steer root to another engine, or to a program that holds credentials.
    user, callers = (User(0, 0), {}) if order.is_vouched_for else (order.caller.user, order.request.environment)
    daemons = {name: os.environ[name] for name in ("DOCKER_HOST", "PATH") if name in os.environ}
    return RunContainer(
        user=user,
        settings=daemons | {name: callers[name] for name in _DOCKERS_VARIABLES if callers.get(name)},
        image=job.image,
        may_pull=tool.may_pull,
        entrypoint=job.entrypoint,
        command=job.command,
        environment=job.env,
        uid=uid,
        gate=gate,
        mountpoints={at: shown not in files for shown, at in order.targets.items()},
        memory_bytes=order.memory_bytes,
        pids=order.pids,
        cpus=order.policy.cpus,
        writes_directly=any(isinstance(step, Bind) and step.writable for step in tool.plan.steps),
    )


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


async def _take_hold(pid: int, jail: Jail, freezer: Freezer | None, undo: AsyncExitStack) -> None:
    """Of its cgroup: for recovery, if its helper dies with the daemon, and to freeze it with the run's jails."""
    if not (directory := await asyncio.to_thread(cgroups.freezer_of, pid)):
        if freezer:
            raise Refusal("beside enclaves its container must be frozen, and it has no cgroup that sandboxd can see")
        return
    os.symlink(directory, f"{jail.scratch}/{cgroups.CONTAINERS_GROUP}")
    undo.callback((group := cgroups.Freezable(directory)).kill_and_thaw)
    if freezer:
        await freezer.add(group)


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
