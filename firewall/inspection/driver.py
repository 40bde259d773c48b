"""Runs mitmproxy's layers, which do no I/O, on the firewall's reactor. So they dial through the gate like all else."""

import socket
from abc import ABC, abstractmethod
from collections import deque

from mitmproxy.connection import Connection, ConnectionState
from mitmproxy.proxy import commands, events
from mitmproxy.proxy.layer import Layer

from firewall.gate import Gate, Unreachable, Upstream
from firewall.reactor import Background, Stream

_READ_BYTES = 1 << 18
_MAX_BACKLOG_BYTES = 16 << 20


class Link:
    def __init__(self, connection: Connection, stream: Stream, upstream: Upstream | None = None) -> None:
        self.connection, self.stream, self.upstream = connection, stream, upstream
        self.outbox: deque[bytes] = deque()
        self.sending: Background | None = None

    def take(self) -> bytes:
        """The next pieces to send, such as a head and its body: each write is a system call and wakes the peer."""
        pieces, room = [], _READ_BYTES
        while self.outbox and room > 0:
            pieces.append(self.outbox.popleft())
            room -= len(pieces[-1])
        return b"".join(pieces)


class Driver(ABC):
    """One client's connection, and those that its requests open."""

    def __init__(self, gate: Gate, client: Stream, layer: Layer) -> None:
        self.gate, self.client = gate, Link(layer.context.client, client)
        self.links: dict[Connection, Link] = {self.client.connection: self.client}
        self._layer = layer
        self._is_over = False

    @abstractmethod
    async def dial(self) -> Upstream: ...

    @abstractmethod
    def hook(self, hook: commands.StartHook) -> None: ...

    @abstractmethod
    def arriving(self, size: int) -> None:
        """From the client. May raise ValueError."""

    @abstractmethod
    def backlog(self) -> int:
        """What the layers hold back for the client."""

    @abstractmethod
    def broke_off(self) -> None:
        """A connection failed, and did not merely end."""

    @abstractmethod
    def give_up(self, reason: str) -> None: ...

    async def serve(self, early: bytes) -> None:
        try:
            self._handle(events.Start())
            await self._read(self.client, early)
            if self.client.sending:
                await self.client.sending.finished()
        finally:
            self._end()

    def _end(self) -> None:
        self._is_over = True
        for link in list(self.links.values()):
            self._drop(link)

    async def _read(self, link: Link, data: bytes) -> None:
        try:
            while (data := data or await link.stream.receive(_READ_BYTES)) and link.connection.state:
                if link.upstream:
                    link.upstream.received += len(data)
                self._handle(events.DataReceived(link.connection, data))
                data = b""
                await self._keep_pace(link)
        except OSError:
            if link.connection.state:
                self.broke_off()
        link.connection.state &= ~ConnectionState.CAN_READ
        self._handle(events.ConnectionClosed(link.connection))

    async def _keep_pace(self, link: Link) -> None:
        # A server is read on while it is slow to take a request, since it may be answering.
        for other in [self.client] if link.upstream else list(self.links.values()):
            if other.sending:
                await other.sending.finished()
            if other.upstream:
                other.stream.wake_reader()  # the client may have made room
        while link.upstream and self.backlog() > _MAX_BACKLOG_BYTES:
            await link.stream.readable()
        await self.gate.reactor.pause()

    def _handle(self, event: events.Event) -> None:
        pending = deque([event])
        try:
            if isinstance(event, events.DataReceived) and event.connection is self.client.connection:
                self.arriving(len(event.data))
            while pending and not self._is_over:
                for command in self._layer.handle_event(pending.popleft()):
                    if isinstance(command, commands.StartHook):
                        self.hook(command)
                        pending += [events.HookCompleted(command)] * bool(command.blocking)
                    else:
                        self._obey(command)
        except Exception as error:  # mitmproxy raises on what it does not implement
            self.give_up(str(error) if type(error) is ValueError else "its exchange could not be followed")
            self._end()

    def _obey(self, command: commands.Command) -> None:
        if isinstance(command, commands.OpenConnection):
            self.gate.reactor.spawn(self._open(command))
        elif isinstance(command, commands.ConnectionCommand) and (link := self.links.get(command.connection)):
            if isinstance(command, commands.SendData):
                link.outbox.append(command.data)
            elif isinstance(command, commands.CloseTcpConnection) and command.half_close:
                link.connection.state &= ~ConnectionState.CAN_WRITE
            else:
                link.connection.state = ConnectionState.CLOSED
            link.sending = link.sending or Background(self.gate.reactor, self._send(link))

    async def _send(self, link: Link) -> None:
        state = ConnectionState
        try:
            while link.outbox:
                await link.stream.send(data := link.take())
                if link.upstream:
                    link.upstream.sent += len(data)
            if link.connection.state == state.CAN_READ:
                link.stream.socket.shutdown(socket.SHUT_WR)
        except OSError:
            link.outbox.clear()  # what the peer has said is still read
        link.sending = None
        if link.connection.state == state.CLOSED:
            self._drop(link)

    async def _open(self, command: commands.OpenConnection) -> None:
        try:
            upstream = await self.dial()
        except Unreachable as error:
            command.connection.error = str(error)
            return self._handle(events.OpenConnectionCompleted(command, str(error)))
        self.links[command.connection] = link = Link(command.connection, upstream.stream, upstream)
        if self._is_over:
            return self._drop(link)
        command.connection.state = ConnectionState.OPEN
        self._handle(events.OpenConnectionCompleted(command, None))
        return await self._read(link, upstream.early)

    def _drop(self, link: Link) -> None:
        if self.links.pop(link.connection, None) and link.upstream:
            self.gate.hang_up(link.upstream)
        link.stream.close()
