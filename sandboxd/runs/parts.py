"""The parts that a run is made of, each prepared ahead and owning all that must be undone for it."""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

from sandboxd.jail.cgroups import Cgroup, Parents
from sandboxd.jail.protocol import Blueprint, Furnish, Listen, Prepare
from sandboxd.processes.channel import Ready
from sandboxd.processes.children import Child, WarmParent
from sandboxd.processes.uids import Uid
from sandboxd.runs.state import remove_tree
from sandboxd.workers.auditor import Attend
from sandboxd.workers.service import Confine


@dataclass
class Part:
    process: Child
    undo: AsyncExitStack
    uid: int

    @property
    def is_idle(self) -> bool:
        return self.process.is_idle

    async def close(self) -> None:
        await self.undo.aclose()


@dataclass
class Jail(Part):
    scratch: str
    cgroup: Cgroup
    listeners: list[int]  # the LLM proxy's, the gateway's, then the firewall's
    auditor: Child
    sidecar: list[int] = field(default_factory=list)  # more listeners for the LLM proxy

    @property
    def is_idle(self) -> bool:
        return self.process.is_idle and self.auditor.is_idle

    @property
    def firewall_listeners(self) -> list[int]:
        return self.listeners[2:]

    async def listen(
        self, ports: list[int], abstract: str | None = None, sidecar: Sequence[tuple[str, int]] = ()
    ) -> None:
        if ports or abstract or sidecar:
            await self.process.send(Listen(sorted(set(ports)), abstract, [*sidecar]))
            fds = (await self.process.receive(Ready))[1]
            self.sidecar = fds[: len(sidecar)]
            self.listeners.extend(fds[len(sidecar) :])
            self.undo.callback(_close_all, self.sidecar)

    async def furnish(self, order: Furnish, namespaces: list[int]) -> None:
        """Its listeners are then those in the container."""
        self.close_listeners()
        await self.process.send(order, namespaces)
        self.listeners.extend((await self.process.receive(Ready))[1])

    def close_listeners(self) -> None:
        _close_all(self.listeners)
        _close_all(self.sidecar)


async def prepare_jail(
    builder: WarmParent, auditors: WarmParent, blueprint: Blueprint, directory: str, parents: Parents
) -> Jail:
    async with AsyncExitStack() as undo:
        uid = Uid()
        undo.callback(uid.release)
        name = os.urandom(6).hex()
        # The directory comes first and goes last: recovery finds the cgroup by its name.
        os.makedirs(f"{directory}/{name}/bench", 0o700)
        scratch = f"{directory}/{name}"
        undo.push_async_callback(asyncio.to_thread, remove_tree, scratch)
        cgroup = Cgroup(parents, name)
        undo.push_async_callback(remove_cgroup, cgroup)
        joined = cgroup.create()
        process = await builder.fork()
        undo.push_async_callback(process.close)
        auditors_uid = Uid()
        undo.callback(auditors_uid.release)
        inits_end, auditors_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with inits_end, auditors_end:
            await process.send(Prepare(blueprint, uid.number, scratch, joined), [inits_end.fileno()])
            auditor = await auditors.fork()
            undo.push_async_callback(auditor.close)
            attend = Attend(auditors_uid.number, uid.number, blueprint.auditor_filter, blueprint.audited_calls)
            await auditor.send(attend, [auditors_end.fileno()])
        await auditor.receive(Ready)
        _, listeners = await process.receive(Ready)
        undo.callback(_close_all, listeners)
        return Jail(process, undo.pop_all(), uid.number, scratch, cgroup, listeners, auditor)


async def prepare_service(parent: WarmParent, blueprint: Blueprint, signs_for_aws: bool = False) -> Part:
    async with AsyncExitStack() as undo:
        uid = Uid()
        undo.callback(uid.release)
        process = await parent.fork()
        undo.push_async_callback(process.close)
        await process.send(Confine(uid.number, blueprint.service_filter, signs_for_aws))
        await process.receive(Ready)
        return Part(process, undo.pop_all(), uid.number)


async def remove_cgroup(cgroup: Cgroup) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(10):
            while not cgroup.remove():
                await asyncio.sleep(0.01)


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
