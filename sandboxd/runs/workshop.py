"""Where a daemon's runs get their parts."""

import asyncio
import json
from collections.abc import Coroutine, Sequence
from functools import partial
from typing import Any

from firewall.policy import FirewallPolicy
from sandboxd.files import write_whole
from sandboxd.jail import cgroups
from sandboxd.jail.protocol import Blueprint
from sandboxd.processes.channel import Message
from sandboxd.processes.children import Child, WarmParent
from sandboxd.processes.spares import Spares
from sandboxd.runs.buffers import BufferWatch
from sandboxd.runs.parents import Parents
from sandboxd.runs.parts import Jail, Part, prepare_jail, prepare_service


class Errands:
    def __init__(self, parent: WarmParent) -> None:
        self.spares = Spares(parent.fork)
        self._chores: set[asyncio.Task[None]] = set()

    async def run(self, job: Message, expected: Any, fds: Sequence[int] = ()) -> tuple[Any, list[int]]:
        helper = await self.spares.take()
        try:
            await helper.send(job, fds)
            reply = await helper.receive(expected)
        except BaseException:
            await helper.close()
            raise
        self.later(helper.close())
        return reply

    def later(self, chore: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)

    async def close(self) -> None:
        await asyncio.gather(self.spares.close(), *self._chores)


class Workshop:
    def __init__(self, parents: Parents, cgroup_parents: cgroups.Parents, stock: int) -> None:
        """`stock` is how many spares of each kind to keep."""
        self.errands = Errands(parents.errands)
        self.buffers = BufferWatch()
        self.jails = Spares(self._prepare_jail)
        plain = parents.firewalls["plain"]
        self._services = {plain: Spares(partial(self._prepare_service, plain))}
        self.llm_proxies = Spares(lambda: self._prepare_service(parents.llm))
        self._parents, self._cgroup_parents, self._stock = parents, cgroup_parents, stock
        self._blueprint: Blueprint | None = None
        self._compiling = asyncio.Lock()
        if cgroup_parents:  # a daemon that only reads records must start on a full disk
            write_whole(f"{parents.directory}/cgroups.json", json.dumps(cgroup_parents).encode())

    def stock_up(self) -> None:
        for spares in self._all_spares():
            spares.stock_up(self._stock)

    def _all_spares(self) -> list[Spares[Any]]:
        return [self.jails, self.errands.spares, *self._services.values(), self.llm_proxies]

    async def firewall(self, policy: FirewallPolicy) -> Part:
        kind = "inspecting" if policy.inspects else "tls-proxy" if policy.has_secure_proxy else "plain"
        return await self._service(self._parents.firewalls[kind])

    async def gateway(self, has_outputs: bool) -> Part:
        return await self._service(self._parents.gateways["outputs" if has_outputs else "plain"])

    async def _service(self, parent: WarmParent) -> Part:
        """A parent is started, and its spares kept, only once a run has needed one."""
        if parent not in self._services:
            self._services[parent] = Spares(partial(self._prepare_service, parent))
        return await self._services[parent].take()

    async def llm_proxy(self, signs_for_aws: bool) -> Part:
        """Spares do not load botocore."""
        if signs_for_aws:
            return await prepare_service(self._parents.llm, await self._compiled(), signs_for_aws)
        return await self.llm_proxies.take()

    async def close(self) -> None:
        self._stock = 0
        await asyncio.gather(*(spares.close() for spares in self._all_spares()))
        await self.errands.close()

    async def _prepare_jail(self) -> Jail:
        parents = self._parents
        return await prepare_jail(
            parents.builder, parents.auditor, await self._compiled(), parents.directory, self._cgroup_parents
        )

    async def _prepare_service(self, parent: WarmParent) -> Part:
        return await prepare_service(parent, await self._compiled())

    async def _compiled(self) -> Blueprint:
        async with self._compiling:
            if self._blueprint is None:
                process, sock = self._parents.take_compiler()
                try:
                    self._blueprint = (await Child("filter compiler", sock).receive(Blueprint))[0]
                finally:
                    sock.close()
                    process.kill()
                    process.wait()
            assert self._blueprint
            return self._blueprint
