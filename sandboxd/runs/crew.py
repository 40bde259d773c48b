"""The services of one jail."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from msgspec.json import Decoder

from sandboxd.processes.channel import Message
from sandboxd.processes.children import Child
from sandboxd.runs.jail_order import JailOrder
from sandboxd.runs.parts import Jail, Part
from sandboxd.runs.service import AUDIT_EVENTS, FIREWALL_EVENTS, Desk, Note, Service
from sandboxd.runs.workshop import Workshop
from sandboxd.workers.auditor import Observe
from sandboxd.workers.service import ServeFirewall


class Crew:
    def __init__(self, workshop: Workshop, undo: AsyncExitStack, note: Note, fail: Callable[[str], None]) -> None:
        self._workshop, self._undo, self._note, self._fail = workshop, undo, note, fail
        self._services: list[Service] = []

    def own(self, part: Part) -> Child:
        self._undo.push_async_callback(part.close)
        return part.process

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
        return await self.hire(process, FIREWALL_EVENTS, ServeFirewall(order.firewall), jail.firewall_listeners)

    async def wait_until_serving(self) -> None:
        for service in self._services:
            await service.wait_until_serving()

    async def finish(self) -> None:
        await asyncio.gather(*(each.finish() for each in self._services))
