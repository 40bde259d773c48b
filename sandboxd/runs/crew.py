"""The services of one jail."""

import asyncio
import os
import select
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from msgspec.json import Decoder
from msgspec.structs import replace

from firewall.names import parse_host
from sandboxd import linux
from sandboxd.errors import Refusal, explain
from sandboxd.processes.channel import Message
from sandboxd.processes.children import Child, readable
from sandboxd.runs.jail_order import JailOrder
from sandboxd.runs.parts import Jail, Part
from sandboxd.runs.service import AUDIT_EVENTS, FIREWALL_EVENTS, PROXY_EVENTS, Desk, Note, Service
from sandboxd.runs.workshop import Workshop
from sandboxd.workers.auditor import Observe
from sandboxd.workers.neighbours import FoundContainers
from sandboxd.workers.service import ServeFirewall, ServeModels


class Crew:
    def __init__(self, workshop: Workshop, undo: AsyncExitStack, note: Note, fail: Callable[[str], None]) -> None:
        self._workshop, self._undo, self._note, self._fail = workshop, undo, note, fail
        self._services: list[Service] = []
        self._uids: list[int] = []
        self._waiting: asyncio.Task[None] | None = None

    def own(self, part: Part) -> Child:
        self._undo.push_async_callback(part.close)
        self._uids.append(part.uid)
        return part.process

    def bound_buffers(self, jail: Jail, memory: int, exceeded: Callable[[str], None] | None = None) -> None:
        """Those of the jail's sockets and of its services', while the jail still has its listeners."""
        watching = self._workshop.buffers.watching(jail.listeners[0], self._uids, memory, exceeded or self._fail)
        self._undo.enter_context(watching)

    async def hire(
        self, process: Child, events: Decoder[Any], orders: Message, fds: list[int], desk: Desk | None = None
    ) -> Service:
        service = Service(process, events, self._note, self._fail, desk)
        self._undo.push_async_callback(service.finish)
        self._services.append(service)
        await service.send_orders(orders, fds)
        return service

    async def hire_auditor(self, jail: Jail, order: JailOrder) -> None:
        await self.hire(jail.auditor, AUDIT_EVENTS, Observe(order.secrets_in_the_jail), [])

    async def hire_firewall(self, jail: Jail, order: JailOrder) -> Service:
        process = self.own(await self._workshop.firewall(order.firewall))
        policy, lives = order.firewall, list[int]()
        if search := order.container_search:
            found, lives = await self._workshop.errands.run(search, FoundContainers)
            for fd in lives:
                self._undo.callback(os.close, fd)
            policy = replace(policy, containers=dict(zip(map(parse_host, search.names), found.addresses, strict=True)))
        return await self.hire(process, FIREWALL_EVENTS, ServeFirewall(policy), jail.firewall_listeners + lives)

    def hire_proxy_when_asked(self, orders: ServeModels, listeners: list[int]) -> None:
        """One with no key can only describe itself, and few commands ask it to."""
        kept = [self._undo.enter_context(linux.closing(os.dup(fd))) for fd in listeners]
        self._waiting = asyncio.create_task(self._hire_proxy(orders, kept))
        self._undo.push_async_callback(self._stop_waiting)

    async def _hire_proxy(self, orders: ServeModels, listeners: list[int]) -> None:
        try:
            with select.epoll() as callers:
                for fd in listeners:
                    callers.register(fd, select.EPOLLIN)
                await readable(callers.fileno())
            proxy = await self.hire(self.own(await self._workshop.llm_proxy(False)), PROXY_EVENTS, orders, listeners)
            await proxy.wait_until_serving()
        except (Refusal, OSError) as error:
            self._fail(explain(error))

    async def _stop_waiting(self) -> None:
        if self._waiting and self._waiting.cancel():
            await asyncio.wait([self._waiting])

    async def wait_until_serving(self) -> None:
        for service in self._services:
            await service.wait_until_serving()

    async def finish(self) -> None:
        await self._stop_waiting()
        await asyncio.gather(*(each.finish() for each in self._services))
