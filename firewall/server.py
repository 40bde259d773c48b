"""Accepts what arrives on the firewall's sockets and sends each connection down its path."""

import errno
import re
import socket
import struct
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple, Protocol

from firewall import hello
from firewall.askers import Askers
from firewall.events import Sink, Via
from firewall.gate import Gate, Route, Secure, Unreachable
from firewall.http import HttpSession, error_reply, refusal_reply, send_last
from firewall.limits import MAX_HEAD_BYTES
from firewall.names import Destination, parse_authority
from firewall.policy import FirewallPolicy
from firewall.reactor import Reactor, Stream
from firewall.resolver import MAX_QUERY_BYTES, Resolver
from firewall.rules import HTTP_PORT, LOOPBACK, TLS_PORT, Verdict, decide_claim
from firewall.tunnel import Tunnels

MAX_CONNECTIONS = 2048
OPENING_SECONDS = 60  # to say where a connection goes
DNS_PORT = 53

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_CONNECT = re.compile(rb"CONNECT ([!-~]+) HTTP/1\.[01]\r?\n")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_IP_PKTINFO = 8
_PKTINFO = struct.Struct("i4s4s")  # interface, local address, the packet's destination


class Listeners(NamedTuple):
    transparent: socket.socket  # each accepted socket's own address is the one that the client dialled
    proxy: socket.socket
    dns: socket.socket
    askers: socket.socket  # to whoever can say which program holds a port
    host_ports: list[socket.socket]  # each leads to the same port of this process's own localhost
    lives: dict[str, int]  # for each container, a descriptor that becomes readable when it ends


class Inspector(Protocol):
    certificate: str  # of the authority that the jail must trust

    async def serve(self, via: Via, client: Stream, route: Route, hello: bytes) -> None: ...


class Extras(NamedTuple):
    """What is slow to load, and so given only to a firewall whose policy needs it."""

    secure: Secure | None = None
    inspector: Callable[[Gate], Inspector] | None = None


class Firewall:
    def __init__(self, listeners: Listeners, policy: FirewallPolicy, sink: Sink, extras: Extras) -> None:
        self._reactor = Reactor()
        self._gate = Gate(self._reactor, policy, sink, Askers(listeners.askers, sink), extras.secure, listeners.lives)
        self.inspector = extras.inspector and extras.inspector(self._gate)
        self._resolver = Resolver(self._gate)
        self._tunnels = Tunnels(self._reactor)
        self._open = 0
        self._listeners, self._proxy_alias = listeners, policy.proxy_alias
        for listener in (*listeners[:3], *listeners.host_ports):
            listener.setblocking(False)

    def serve(self, until_readable: int) -> None:
        for task in (
            self._accept(self._listeners.transparent, "transparent", self._serve_transparent),
            self._accept(self._listeners.proxy, "connect", self._serve_proxy),
            self._answer_datagrams(self._listeners.dns),
            *(self._accept(sock, "host-port", self._serve_host_port) for sock in self._listeners.host_ports),
        ):
            self._reactor.spawn(_until_closed(task))
        self._reactor.run(until_readable)
        self._reactor.close()

    async def _accept(self, sock: socket.socket, via: Via, serve: Callable[[Stream], Awaitable[None]]) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit these
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)  # an ACK rides with the answer
        listener, family = Stream(self._reactor, sock), int(sock.family)
        while True:
            try:
                # socket.accept() spends longer converting enums than the kernel does accepting.
                fd, _ = sock._accept()  # type: ignore[attr-defined]
            except ConnectionAbortedError:
                continue
            except BlockingIOError:
                await listener.readable()
                continue
            client = socket.SocketType(family, socket.SOCK_STREAM, 0, fd)
            if self._open >= MAX_CONNECTIONS:
                client.close()
                self._gate.record(via, "", None, Verdict(False, f"{MAX_CONNECTIONS} connections are open"))
                await self._reactor.pause()
                continue
            client.setblocking(False)
            self._open += 1
            self._reactor.spawn(self._attend(Stream(self._reactor, client), serve))

    async def _attend(self, client: Stream, serve: Callable[[Stream], Awaitable[None]]) -> None:
        client.expire_in(OPENING_SECONDS)
        try:
            await serve(client)
        except OSError:
            pass  # a peer went away
        finally:
            self._open -= 1
            client.close()

    async def _serve_transparent(self, client: Stream) -> None:
        address, port = client.socket.getsockname()
        if port == DNS_PORT and self._resolver.name_at(address) == address:
            return await self._answer_stream(client)
        if (address, port) == self._proxy_alias:
            return await self._serve_proxy(client)
        to = Destination(self._resolver.name_at(address), port)
        if port == HTTP_PORT:
            return await HttpSession(self._gate, self._tunnels, client, to).serve(b"")
        self._gate.askers.note_client(to.host, client)
        route = await self._gate.route(to)
        if not route.verdict.allowed:
            self._gate.record("transparent", *to, route.verdict)
            return await send_last(client, hello.ACCESS_DENIED if port == TLS_PORT else b"")
        if route.verdict.inspected == "http":
            return await HttpSession(self._gate, self._tunnels, client, to).serve(b"")
        if port == TLS_PORT or route.verdict.inspected:
            return await self._tunnel_tls("transparent", client, route, b"")
        return await self._tunnel("transparent", client, route, b"")

    async def _serve_host_port(self, client: Stream) -> None:
        port = client.socket.getsockname()[1]
        verdict = Verdict(True, "the policy opens this port of the host", f"host port {port}")
        await self._tunnel("host-port", client, Route(Destination("localhost", port), verdict, [*LOOPBACK]), b"")

    async def _serve_proxy(self, client: Stream) -> None:
        head = b""
        while not (end := _END_OF_HEAD.search(head)) and len(head) <= MAX_HEAD_BYTES:
            if not (more := await client.receive()):
                return None
            head += more
        if not end or not (request := _CONNECT.match(head)):
            return await HttpSession(self._gate, self._tunnels, client, None).serve(head)
        try:
            host, port = parse_authority(request[1].decode())
        except ValueError as error:
            self._gate.record("connect", "", None, Verdict(False, str(error)))
            return await send_last(client, error_reply(HTTPStatus.BAD_REQUEST, str(error)))
        to, early = Destination(host, port or TLS_PORT), head[end.end() :]
        self._gate.askers.note_client(host, client)
        route = await self._gate.route(to)
        if not route.verdict.allowed:
            self._gate.record("connect", *to, route.verdict)
            return await send_last(client, refusal_reply(to, route.verdict))
        if to.port == HTTP_PORT or route.verdict.inspected == "http":
            await client.send(_ESTABLISHED)
            return await HttpSession(self._gate, self._tunnels, client, to).serve(early)
        if route.verdict.inspected or (to.port == TLS_PORT and not route.lookup_error):
            await client.send(_ESTABLISHED)
            return await self._tunnel_tls("connect", client, route, early)
        try:
            return await self._tunnel("connect", client, route, early, _ESTABLISHED)
        except Unreachable as error:
            return await send_last(client, error_reply(HTTPStatus.BAD_GATEWAY, str(error)))

    async def _tunnel_tls(self, via: Via, client: Stream, route: Route, data: bytes) -> None:
        """Nothing is dialled until the ClientHello has named the host that was allowed."""
        while True:
            try:
                if data and route.verdict.names_port and not hello.looks_like_tls(data):
                    refusal = None
                else:
                    refusal = decide_claim(route.to, hello.server_name(data), "TLS server name")
                break
            except ValueError as error:
                fix = None if hello.looks_like_tls(data) or route.verdict.inspected else f"--allow-domains {route.to}"
                refusal = Verdict(False, str(error), fix=fix)
                break
            except hello.Incomplete:
                pass
            try:
                more = await client.receive()
            except OSError:
                more = b""
            if not more:
                return self._gate.record(via, *route.to, route.verdict)
            data += more
        if refusal is None and route.verdict.inspected:
            assert self.inspector
            return await self.inspector.serve(via, client, route, data)
        if refusal is None:
            return await self._tunnel(via, client, route, data)
        self._gate.record(via, *route.to, refusal)
        return await send_last(client, hello.ACCESS_DENIED)

    async def _tunnel(self, via: Via, client: Stream, route: Route, early: bytes, greeting: bytes = b"") -> None:
        upstream = await self._gate.dial(via, route)
        try:
            if greeting := greeting + upstream.early:
                await client.send(greeting)
                upstream.received += len(upstream.early)
            await self._tunnels.join(client, upstream, early)
        finally:
            self._gate.hang_up(upstream)

    async def _answer_datagrams(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
        stream = Stream(self._reactor, sock)
        while True:
            try:
                packet, ancillary, _, sender = sock.recvmsg(MAX_QUERY_BYTES, socket.CMSG_SPACE(_PKTINFO.size))
                if (reply := self._resolver.answer(packet, "udp", sender[1])) and ancillary:
                    # Answer as whichever server was asked, or the client would ignore the reply.
                    asked = _PKTINFO.pack(0, _PKTINFO.unpack(ancillary[0][2])[2], bytes(4))
                    sock.sendmsg([reply], [(socket.IPPROTO_IP, _IP_PKTINFO, asked)], 0, sender)
            except BlockingIOError:
                await stream.readable()
            except OSError:
                if stream.fd < 0:
                    raise
            await self._reactor.pause()

    async def _answer_stream(self, client: Stream) -> None:
        data = b""
        while (size := int.from_bytes(data[:2].ljust(2, b"\0"))) <= MAX_QUERY_BYTES:
            if len(data) < 2 + size:
                if not (more := await client.receive()):
                    return
                data += more
                continue
            if not (reply := self._resolver.answer(data[2 : 2 + size], "tcp", client.socket.getpeername()[1])):
                return
            await client.send(len(reply).to_bytes(2) + reply)
            await self._reactor.pause()
            data = data[2 + size :]


async def _until_closed(task: Awaitable[None]) -> None:
    try:
        await task
    except OSError as error:
        if error.errno not in (errno.ECANCELED, errno.EBADF):
            raise
