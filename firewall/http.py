"""Plain HTTP. Each request is checked, then written anew, so the server reads what the firewall read."""

import re
import socket
from collections import deque
from http import HTTPStatus

import h11
from h11 import _readers
from msgspec.structs import replace

from firewall.canaries import OVERLAP, head_of
from firewall.gate import Gate, Route, Unreachable, Upstream
from firewall.limits import IDLE_SECONDS, MAX_HEAD_BYTES, RECORDED_PATH_LENGTH
from firewall.names import Destination, parse_authority
from firewall.reactor import Background, Stream
from firewall.rules import HTTP_PORT, TLS_PORT, Verdict, decide_claim
from firewall.tunnel import Tunnels
from firewall.upstream_proxy import UpstreamProxy, is_proxys_own

LINGER_SECONDS = 2
MAX_STATUSES = 10_000  # recorded for one connection

_ABSOLUTE_URL = re.compile(r"http://([^/?#@]*)([/?].*)?", re.IGNORECASE)
_DROPPED = (b"host", b"proxy-authorization", b"proxy-connection", b"upgrade")

# These two of h11's patterns would try every split of a run of spaces before they fail: 11 s for 60 KB.
for _name, _slow, _linear in (("header_field_re", rb":[ \t]*", b"+"), ("chunk_header_re", b";.*", rb"(?=\r\n)")):
    vars(_readers)[_name] = re.compile(vars(_readers)[_name].pattern.replace(_slow, _slow + _linear, 1))

Headers = list[tuple[bytes, bytes]]


def error_reply(status: HTTPStatus, message: str) -> bytes:
    body = f"sandboxd: {message}\n".encode()
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def refusal_text(what: object, verdict: Verdict) -> str:
    return f"refused {what}: {verdict.reason}" + (f" (to allow it: {verdict.fix})" if verdict.fix else "")


def refusal_reply(what: object, verdict: Verdict) -> bytes:
    return error_reply(HTTPStatus.FORBIDDEN, refusal_text(what, verdict))


async def send_last(client: Stream, data: bytes) -> None:
    """Closing over unread input would reset the connection and could lose these words."""
    await client.send(data)
    client.socket.shutdown(socket.SHUT_WR)
    client.expire_in(LINGER_SECONDS)
    while await client.receive(1 << 20):
        await client.pause()


class _Peer:
    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self.http = h11.Connection(role, MAX_HEAD_BYTES)
        self.read = self.written = 0
        self.held: deque[object] = deque()  # events that were read ahead

    async def next(self) -> object:
        return self.held.popleft() if self.held else await self.receive()

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            data = await self.stream.receive(1 << 18)
            self.read += len(data)
            self.http.receive_data(data)
        return event

    async def send(self, event: h11.Event) -> None:
        data = self.http.send(event) or b""
        self.written += len(data)
        await self.stream.send(data)


class HttpSession:
    """One client connection. `bound_to` is where it was aimed; None if it came to the proxy port."""

    def __init__(self, gate: Gate, tunnels: Tunnels, client: Stream, bound_to: Destination | None) -> None:
        self._gate, self._tunnels, self._bound_to = gate, tunnels, bound_to
        self._client = _Peer(client, h11.SERVER)
        self._link: tuple[Upstream, _Peer] | None = None
        self._uploading: Background | None = None
        self._place, self._tail = "", b""
        self._is_head = False

    async def serve(self, early: bytes) -> None:
        client = self._client
        if early:
            client.http.receive_data(early)
        try:
            while await self._serve_request():
                client.http.start_next_cycle()
                await self._gate.reactor.pause()
        except Unreachable as error:
            await self._stop_upload()
            await self._say_last(error_reply(HTTPStatus.BAD_GATEWAY, str(error)))
        except h11.ProtocolError:
            if client.http.our_state is h11.SEND_RESPONSE:
                await self._stop_upload()
                message = "the exchange with the server broke off or was not valid HTTP"
                await self._say_last(error_reply(HTTPStatus.BAD_GATEWAY, message))
        finally:
            self._gate.holding.release(self)
            self._hang_up()

    async def _serve_request(self) -> bool:
        """Returns whether the connection can take another."""
        self._client.stream.expire_in(IDLE_SECONDS)
        self._is_head = False
        try:
            request = await self._client.next()
            if not isinstance(request, h11.Request):
                return False
            self._is_head = request.method == b"HEAD"
            to, claimed, outgoing = self._read(request)
        except (ValueError, h11.ProtocolError) as error:
            verdict = Verdict(False, str(error) if isinstance(error, ValueError) else "it is not valid HTTP")
            host, port = self._bound_to or ("", None)
            self._gate.record("http", host, port, verdict)
            await self._say_last(error_reply(HTTPStatus.BAD_REQUEST, verdict.reason))
            return False
        self._client.stream.expire_in(None)
        # The query is left out of the record: tokens travel there.
        summary: str | None
        summary = (outgoing.method + b" " + outgoing.target).partition(b"?")[0][:RECORDED_PATH_LENGTH].decode()
        self._gate.askers.note_client(to.host, self._client.stream)
        self._place, self._tail = f"a plain HTTP request to {to.host}", b""
        self._look_for_canaries(
            head_of(request.target, request.headers) + b"\n" + self._client.http.trailing_data[0][:MAX_HEAD_BYTES]
        )
        route = await self._gate.route(to)
        verdict = route.verdict
        if verdict.inspected == "https":
            verdict = Verdict(False, "it is plain HTTP to a port whose TLS is inspected")
        elif verdict.inspected:
            verdict, summary = await self._inspect(to, outgoing)
            route = replace(route, verdict=verdict)
        elif verdict and to.port == TLS_PORT and not verdict.names_port:
            verdict = Verdict(False, "it is plain HTTP to the TLS port", fix=f"--allow-domains {to}")
        if verdict and (mismatch := decide_claim(to, claimed, "Host header")) is not None:
            verdict = mismatch
        if not verdict:
            self._gate.record("http", to.host, to.port, verdict, request=summary)
            await self._say_last(refusal_reply(to, verdict))
            return False
        if route.through:
            outgoing = _for_a_proxy(outgoing, to, route.through)
        return await self._exchange(*await self._link_to(route, summary), outgoing, route.through)

    async def _say_last(self, reply: bytes) -> None:
        head, blank_line, _ = reply.partition(b"\r\n\r\n")
        await send_last(self._client.stream, head + blank_line if self._is_head else reply)

    def _look_for_canaries(self, data: bytes | bytearray) -> None:
        self._gate.canaries.check(whole := self._tail + data, self._place)
        self._tail = whole[-OVERLAP:]

    async def _inspect(self, to: Destination, request: h11.Request) -> tuple[Verdict, str | None]:
        from firewall.inspection.judge import Request, judge  # loaded already, in a firewall that inspects

        client, body = self._client, []
        if _is_websocket(request):
            return Verdict(False, "a WebSocket can be inspected only over https"), None
        if client.http.they_are_waiting_for_100_continue:
            await client.send(h11.InformationalResponse(status_code=HTTPStatus.CONTINUE, headers=[]))
        self._gate.holding.release(self)
        try:
            while isinstance(event := await client.receive(), h11.Data):
                self._gate.holding.add(self, len(event.data))
                body.append(event.data)
                self._look_for_canaries(event.data)
                client.held.append(event)
                await self._gate.reactor.pause()
        except ValueError as error:
            return Verdict(False, str(error)), None
        client.held.append(event)
        asked = Request(request.method, request.target, request.headers.raw_items(), b"".join(body))
        return judge(self._gate.rules, "http", to, asked)[:2]

    def _read(self, request: h11.Request) -> tuple[Destination, str | None, h11.Request]:
        """Where the request goes, the host that its header claims, and the request to send there."""
        target, to = request.target.decode(), self._bound_to
        fields = dict(request.headers)
        authority = fields.get(b"host", b"").decode("latin-1")
        if url := _ABSOLUTE_URL.fullmatch(target):
            host, port = parse_authority(url[1])
            if to and to.host != host:
                raise ValueError(f"its URL names another host, {host}")
            to = to or Destination(host, port or HTTP_PORT)
            target, authority = "/" + (url[2] or "").removeprefix("/"), authority or url[1]
        if https := re.match(r"(?i)https://([\w.:-]{1,260})", target, re.ASCII):
            raise ValueError(f"it asked for https://{https[1]} without CONNECT; unset HTTPS_PROXY for that program")
        if not to or request.method == b"CONNECT" or not (target.startswith("/") or target == "*"):
            raise ValueError("this proxy takes an http:// URL, or CONNECT as a connection's first request")
        if b"content-length" in fields and b"transfer-encoding" in fields:
            raise ValueError("it has both Content-Length and Transfer-Encoding")
        headers: Headers = [(b"Host", (authority or str(to)).encode("latin-1"))]
        headers += [field for field in request.headers.raw_items() if field[0].lower() not in _DROPPED]
        if _is_websocket(request):  # any other protocol, such as HTTP/2 in the clear, would hide later requests
            headers.append((b"Upgrade", b"websocket"))
        claimed = parse_authority(authority)[0] if authority else to.host
        return to, claimed, h11.Request(method=request.method, target=target, headers=headers)

    async def _link_to(self, route: Route, summary: str | None) -> tuple[Upstream, _Peer]:
        if self._link and self._link[0].to == route.to and _is_quiet(self._link[1]):
            self._gate.record("http", *route.to, route.verdict, self._link[0].number, summary)
            return self._link
        self._hang_up()
        upstream = await self._gate.dial("http", route, summary)
        self._link = upstream, _Peer(upstream.stream, h11.CLIENT)
        return self._link

    async def _exchange(
        self, upstream: Upstream, server: _Peer, request: h11.Request, proxy: UpstreamProxy | None
    ) -> bool:
        client = self._client
        await server.send(request)
        # The two directions overlap: a server may answer before it has read the body.
        upload = self._uploading = Background(self._gate.reactor, self._upload(server))
        while server.http.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            event = await server.next()
            if isinstance(event, h11.Response | h11.InformationalResponse):
                if event.status_code == HTTPStatus.SWITCHING_PROTOCOLS and not _is_websocket(event):
                    raise h11.RemoteProtocolError("it switched to a protocol that was not offered")
                if proxy and is_proxys_own(event.status_code, event.headers):
                    upstream.error = proxy.refusal(event.status_code)
                    raise Unreachable(upstream.error)
                is_final = isinstance(event, h11.Response) or event.status_code == HTTPStatus.SWITCHING_PROTOCOLS
                if is_final and len(upstream.statuses) < MAX_STATUSES:
                    upstream.statuses.append(event.status_code)
                if event.status_code < HTTPStatus.OK and client.http.their_http_version == b"1.0":
                    continue
                # h11 sends only HTTP/1.1, whatever the server spoke.
                event = type(event)(
                    status_code=event.status_code, reason=event.reason, headers=event.headers.raw_items()
                )
            assert isinstance(event, h11.Event)
            await client.send(event)
            await self._gate.reactor.pause()
        if client.http.their_state is h11.SEND_BODY:  # many clients read the reply only once they have sent it all
            if client.http.our_state is h11.MUST_CLOSE:
                client.stream.socket.shutdown(socket.SHUT_WR)
            client.stream.expire_in(IDLE_SECONDS)
            self._hang_up()
        client.stream.wake_reader()
        await upload.finished()
        if server.http.their_state is h11.SWITCHED_PROTOCOL:
            await client.stream.send(server.http.trailing_data[0])
            await self._tunnels.join(client.stream, upstream, client.http.trailing_data[0])
            return False
        if server.http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            server.http.start_next_cycle()
        else:
            self._hang_up()
        return client.http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}

    async def _upload(self, server: _Peer) -> None:
        client = self._client
        try:
            while not isinstance(event := await client.next(), h11.EndOfMessage):
                assert isinstance(event, h11.Data)
                self._look_for_canaries(event.data)
                await _offer(server, event)
                await self._gate.reactor.pause()
            await _offer(server, h11.EndOfMessage())  # without trailers, which nothing has checked
            if client.http.trailing_data[0] or not await self._client_leaves(server):
                return
        except (h11.ProtocolError, ConnectionResetError):
            pass
        # The server decides what a client that says no more means, as it would without us.
        server.stream.socket.shutdown(socket.SHUT_WR)
        server.stream.expire_in(IDLE_SECONDS)

    async def _client_leaves(self, server: _Peer) -> bool:
        """Waits until the client closes or speaks again, or the reply is over."""
        stream = self._client.stream
        while self._link and server.http.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            try:
                return not stream.socket.recv(1, socket.MSG_PEEK)
            except BlockingIOError:
                await stream.readable()
        return False

    async def _stop_upload(self) -> None:
        """Only one task may wait for the client. What it has yet to send is read and dropped."""
        self._hang_up()
        if self._uploading:
            self._client.stream.expire_in(IDLE_SECONDS)
            self._client.stream.wake_reader()
            await self._uploading.finished()

    def _hang_up(self) -> None:
        if self._link:
            (upstream, server), self._link = self._link, None
            upstream.sent += server.written
            upstream.received += server.read
            self._gate.hang_up(upstream)


def _for_a_proxy(request: h11.Request, to: Destination, proxy: UpstreamProxy) -> h11.Request:
    # With Max-Forwards, a proxy answers a TRACE itself, by quoting our request.
    kept = [field for field in request.headers.raw_items() if field[0].lower() != b"max-forwards"]
    target = f"http://{to}".encode() + request.target.removeprefix(b"*")
    return h11.Request(
        method=request.method, target=target, headers=[*kept, *((k.encode(), v.encode()) for k, v in proxy.headers())]
    )


async def _offer(server: _Peer, event: h11.Event) -> None:
    """A server that has stopped reading may still have answered, so the rest of the body is just dropped."""
    if server.http.our_state is h11.SEND_BODY:
        try:
            await server.send(event)
        except OSError:
            server.http.send_failed()


def _is_websocket(message: h11.Request | h11.Response | h11.InformationalResponse) -> bool:
    return [value.lower() for name, value in message.headers if name == b"upgrade"] == [b"websocket"]


def _is_quiet(server: _Peer) -> bool:
    """A kept-alive connection is fit for reuse if the server has neither closed it nor spoken."""
    try:
        server.stream.socket.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return not server.http.trailing_data[0]
    except OSError:
        pass
    return False
