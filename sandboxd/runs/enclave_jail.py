"""One enclave's jail. Nothing that happens in it reaches the run's record, or can fail the run."""

import asyncio
import fcntl
import socket
import struct
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from datetime import datetime

from sandboxd.enclaves import layout
from sandboxd.errors import Refusal
from sandboxd.jail.protocol import Copy, Exited, Launch, Started, Stdio
from sandboxd.jail.steps import Owner, Step
from sandboxd.processes.privileges import User
from sandboxd.records.events import Event
from sandboxd.records.result import Result
from sandboxd.runs.crew import Crew
from sandboxd.runs.enclave_order import EnclaveOrder
from sandboxd.runs.parts import Jail
from sandboxd.runs.service import AUDIT_EVENTS, PROXY_EVENTS
from sandboxd.runs.workshop import Workshop
from sandboxd.workers.auditor import Observe
from sandboxd.workers.service import ServeModels

_STDIO = Stdio(has_stdin=False, terminal=[], merge_stderr=False, rows=0, columns=0)
_SET_FLAGS, _SET_ADDRESS = 0x8914, 0x8916  # of an interface


class EnclaveJail:
    _jail: Jail

    def __init__(self, workshop: Workshop, order: EnclaveOrder, caller: User, shelf: str, veil: list[Step]) -> None:
        self.totals = Result()
        self._workshop, self._order, self._caller, self._shelf, self._veil = workshop, order, caller, shelf, veil
        self._problem: str | None = None

    async def start(self, undo: AsyncExitStack, command: list[str], given: Mapping[str, str]) -> list[int]:
        """Returns its standard output and error. It has no firewall, so nothing answers but an agent's proxy."""
        order, workshop = self._order, self._workshop
        self._jail = jail = await workshop.jails.take()
        undo.push_async_callback(jail.close)
        crew = Crew(workshop, undo, self._count, self._stop)
        await crew.hire(jail.auditor, AUDIT_EVENTS, Observe([]), [])
        if order.agent and given:
            proxy = crew.own(await workshop.llm_proxy(order.upstreams[0].provider == "bedrock"))
            await crew.hire(proxy, PROXY_EVENTS, ServeModels(order.proxy(), False), jail.listeners[:1])
        elif not order.agent:
            _unplug(jail.listeners[0])
        undo.push_async_callback(jail.process.close)  # before the services go
        jail.close_listeners()
        jail.cgroup.limit(order.memory_bytes, order.pids, order.cpus)
        await crew.wait_until_serving()
        owner = Owner(self._caller.uid, self._caller.gid)
        launch = Launch(
            caller=self._caller,
            steps=layout.steps(jail.uid, owner, given, order.home_files),
            veil=self._veil,
            workspace=layout.TOP,
            cwd=layout.REPOSITORY if order.agent else layout.TOP,
            command=command,
            environment=order.variables,
            umask=0o022,
            max_file_bytes=order.scratch_bytes,
            stdio=_STDIO,
            decoys=[],
            copy=Copy("/", self._shelf),
            apparent_memory=order.memory_bytes,
            scratch_in_memory=order.scratch_bytes,
        )
        await jail.process.send(launch)
        return (await jail.process.receive(Started))[1]

    async def wait(self) -> str | None:
        """What went wrong. Afterwards none of its processes is left."""
        with suppress(Refusal):
            try:
                async with asyncio.timeout(self._order.seconds):
                    exited: Exited = (await self._jail.process.receive(Exited))[0]
            except TimeoutError:
                self._stop(f"it reached its timeout of {self._order.seconds:g} s")
            else:
                if not exited.status:
                    return self._problem
                self._problem = self._problem or exited.problem or f"it exited with status {exited.status}"
        await self._jail.process.close()
        limits = "".join(f", at its {name}-limit" for name in self._jail.cgroup.limits_hit())
        return (self._problem or "it was killed") + limits

    def _stop(self, problem: str) -> None:
        self._problem = self._problem or problem
        self._jail.process.kill()

    def _count(self, events: list[tuple[datetime, Event]]) -> None:
        for time, event in events:
            self.totals.count(time, event)


def _unplug(listener: int) -> None:
    """Takes down the loopback in that socket's namespace: any jail can read the machine's counts of packets."""
    for _ in range(2):  # it has two addresses, and its routes go with them
        fcntl.ioctl(listener, _SET_ADDRESS, struct.pack("16sH22x", b"lo", socket.AF_INET))
    fcntl.ioctl(listener, _SET_FLAGS, struct.pack("16s24x", b"lo"))
