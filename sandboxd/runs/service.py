"""A run's firewall, proxy, gateway or auditor, as the daemon sees it: a process, and a pipe of events to record."""

import asyncio
import fcntl
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, Protocol

import msgspec

from firewall.events import FirewallEvent
from proxy.llm.events import ProxyEvent
from proxy.mcp.events import GatewayEvent
from sandboxd.audit.events import AuditEvent
from sandboxd.errors import Refusal
from sandboxd.processes.channel import Message, Ready
from sandboxd.processes.children import Child, Died, readable
from sandboxd.records.events import Event
from sandboxd.workers.reporting import Serving

FINISH_SECONDS = 10
BATCH_SECONDS = 0.01  # waking for every event would cost a busy firewall a third of its speed
_PIPE_BYTES = 1 << 20

# A service can report only its own kinds of event.
FIREWALL_EVENTS = msgspec.json.Decoder(tuple[datetime, FirewallEvent])
PROXY_EVENTS = msgspec.json.Decoder(tuple[datetime, ProxyEvent])
AUDIT_EVENTS = msgspec.json.Decoder(tuple[datetime, AuditEvent])
GATEWAY_EVENTS = msgspec.json.Decoder(tuple[datetime, GatewayEvent])

Note = Callable[[list[tuple[datetime, Event]]], None]


class Desk(Protocol):
    """Does what a service asks of the daemon."""

    @property
    def requests(self) -> Any:
        """Their type."""

    def handle(self, message: Any, service: Child) -> None: ...


class Service:
    def __init__(
        self,
        process: Child,
        events: msgspec.json.Decoder[Any],
        record: Note,
        fail: Callable[[str], None],
        desk: Desk | None = None,
    ) -> None:
        self._desk = desk
        self._process, self._events, self._record, self._fail = process, events, record, fail
        self._pipe = -1
        self._serving: asyncio.Future[Serving | Refusal] = asyncio.get_running_loop().create_future()
        self._partial = b""
        self._is_dismissed = False
        self._tasks: list[asyncio.Task[None]] = []

    async def send_orders(self, order: Message, listeners: Sequence[int]) -> None:
        self._pipe, theirs = os.pipe()
        try:
            os.set_blocking(self._pipe, False)
            with suppress(PermissionError):
                fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            await self._process.send(order, [theirs, *listeners])
        finally:
            os.close(theirs)
        self._tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._collect())]

    async def wait_until_serving(self) -> Serving:
        if isinstance(outcome := await asyncio.shield(self._serving), Refusal):
            raise outcome
        return outcome

    async def finish(self) -> None:
        """Returns when all that it has done is on record."""
        if self._is_dismissed:
            return
        self._is_dismissed = True
        self._process.dismiss()
        if self._tasks:
            watching, collecting = self._tasks
            if not (await asyncio.wait([watching], timeout=FINISH_SECONDS))[0]:
                self._process.kill()
                await watching
            collecting.cancel()
            await asyncio.wait([collecting])
            self._read_events()
        if self._pipe >= 0:
            os.close(self._pipe)

    async def _watch(self) -> None:
        expected = Ready | Serving | self._desk.requests if self._desk else Ready | Serving
        try:
            while not isinstance(message := (await self._process.receive(expected))[0], Ready):
                if isinstance(message, Serving):
                    self._serving.set_result(message)
                elif self._desk:
                    self._desk.handle(message, self._process)
            if not self._is_dismissed:
                raise Died(f"the {self._process.name} stopped")
        except (Refusal, ValueError, RecursionError, asyncio.InvalidStateError) as error:
            is_explained = isinstance(error, Refusal if not self._serving.done() else Died)
            problem = str(error) if is_explained else f"the {self._process.name} failed: {error}"
            if self._serving.done():
                self._fail(problem)
            else:
                self._serving.set_result(Refusal(problem))

    async def _collect(self) -> None:
        while True:
            await readable(self._pipe)
            if not self._read_events():
                return
            await asyncio.sleep(BATCH_SECONDS)

    def _read_events(self) -> bool:
        """False once there can be no more."""
        try:
            data = os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            return True
        lines, _, self._partial = (self._partial + data).rpartition(b"\n")
        try:
            if len(self._partial) > _PIPE_BYTES:
                raise ValueError
            if lines:  # a run that never started has no record
                self._record(self._events.decode_lines(lines))
        except (ValueError, RecursionError):
            self._fail(f"the {self._process.name} sent an event that cannot be read")
            self._process.kill()
            return False
        return bool(data)
