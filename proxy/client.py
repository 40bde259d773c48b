"""How the services that hold credentials speak HTTP to their providers.

aiohttp's client does several Python calls for each HTTP chunk, and a stream has a chunk for every few tokens.
Here the parser appends them to a list. No redirect is followed, since the key would go with it.
"""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from urllib.parse import urlsplit

import httptools

from firewall.codings import CODINGS, Decoder
from firewall.connecting import ask_for_tunnel
from firewall.lookup import look_up
from firewall.names import Destination, parse_host
from firewall.tls_proxy import secure
from firewall.upstream_proxy import UpstreamProxy, is_proxys_own

CONNECT_SECONDS = 30
EARLY_CONNECT_SECONDS = 3  # for an address that has others behind it
FETCH_SECONDS = 30
KEEP_ALIVE_SECONDS = 50  # under the minute after which load balancers drop an idle connection
MAX_FETCH_BYTES = 1 << 20
MAX_HEAD_BYTES = 1 << 18
# Reading never pauses for a slow client: uvloop drops what TLS still holds if the server closes meanwhile.
MAX_UNREAD_BYTES = 64 << 20

Headers = list[tuple[str, str]]
Fetch = Callable[[str, str, dict[str, str], str | None], Awaitable[tuple[int, bytes]]]


class Unreachable(Exception):
    """The request was never sent, so it cost nothing."""


class BrokeOff(Exception):
    """Its message never quotes the provider, whose words could be cut in the middle of a key."""


class Answer:
    """One reply, as it arrives. The parser calls the `on_` methods."""

    def __init__(self, connection: "_Connection", proxy: UpstreamProxy | None) -> None:
        """`proxy` is one that could read the request, and may answer in the provider's place."""
        self._proxy = proxy
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.is_whole = self.may_reuse = False
        self._connection = connection
        self._chunks: list[bytes] = []
        self._unread = 0
        self._is_delimited = False
        self._decoder: Decoder | None = None
        self._is_unreadable = False
        self._failure: str | None = None
        self._news: asyncio.Future[None] | None = None
        self.on_body = self._chunks.append
        self._parser = httptools.HttpResponseParser(self)

    async def opening(self) -> None:
        while not self.status:
            await self._wait()
        if self._proxy and is_proxys_own(self.status, self.headers):
            raise BrokeOff(self._proxy.refusal(self.status))
        if self._is_unreadable:
            raise BrokeOff("the provider compressed its reply in a way that was not asked for")

    async def read(self) -> bytes:
        """Whatever has come, decoded. Empty at the end."""
        while self._chunks or not self.is_whole:
            if not self._chunks:
                await self._wait()
                continue
            data = b"".join(self._chunks)
            self._chunks.clear()
            self._unread = 0
            try:
                if data := self._decoder.decode(data) if self._decoder else data:
                    return data
            except ValueError as error:
                raise BrokeOff(str(error)) from None
        if self._decoder and not self._decoder.is_whole:
            raise BrokeOff("the provider's compressed reply is cut short")
        return b""

    async def read_up_to(self, limit: int) -> bytes:
        body = bytearray()
        while len(body) < limit and (chunk := await self.read()):
            body += chunk
        return bytes(body)

    def release(self) -> None:
        self._connection.release()
        del self._parser  # it refers back to this, and a cycle would wait for the collector

    def abandon(self) -> None:
        """Whoever is reading it is told that it broke off."""
        self._fail("it was given up on")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # and not a trailer
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            return self.headers.clear()
        for name, value in self.headers:
            self._is_delimited |= (name := name.lower()) in (b"content-length", b"transfer-encoding")
            if name == b"content-encoding" and (coding := value.strip().lower()) not in (b"identity", b""):
                self._is_unreadable |= bool(self._decoder) or coding not in CODINGS
                self._decoder = Decoder(coding) if coding in CODINGS else None
        self.status = status
        return None

    def on_message_complete(self) -> None:
        if self.status:
            self.is_whole, self.may_reuse = True, self._parser.should_keep_alive()

    def received(self, data: bytes) -> None:
        self._unread += len(data)
        try:
            if not self._failure:
                self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("the provider's reply is not valid HTTP")
        if not self.status and self._unread > MAX_HEAD_BYTES:
            self._fail("the provider's headers are too long")
        if self._unread > MAX_UNREAD_BYTES:
            self._fail(f"the client left {MAX_UNREAD_BYTES >> 20} MiB of the reply unread")
        self._wake()

    def closed(self, cleanly: bool) -> None:
        self.is_whole |= bool(cleanly and self.status and not self._is_delimited and not self._failure)
        self._fail("the exchange with the provider broke off")

    def _fail(self, reason: str) -> None:
        self._failure, self.may_reuse = self._failure or reason, False
        self._wake()

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    async def _wait(self) -> None:
        if self._failure:
            raise BrokeOff(self._failure)
        self._news = asyncio.get_running_loop().create_future()
        await self._news


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, idle: list["_Connection"]) -> None:
        self.answer: Answer | None = None
        self.idle_since = 0.0
        self._idle = idle

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        if self.answer:
            self.answer.received(data)
        else:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        if self.answer:
            self.answer.closed(cleanly=False)

    def eof_received(self) -> None:
        if self.answer:
            self.answer.closed(cleanly=True)

    def release(self) -> None:
        answer, self.answer = self.answer, None
        if (
            answer
            and answer.may_reuse
            and not self.transport.is_closing()
            and not self.transport.get_write_buffer_size()
        ):
            self.idle_since = asyncio.get_running_loop().time()
            self._idle.append(self)
        else:
            self.transport.abort()


@lru_cache(64)
def _origin(start: str) -> tuple[bool, str, int, str]:
    url = urlsplit(start)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError
    return (
        url.scheme == "https",
        parse_host(url.hostname),
        url.port or (443 if url.scheme == "https" else 80),
        url.netloc,
    )


class Client:
    def __init__(self, trust: ssl.SSLContext, dns_servers: Sequence[str], proxy: UpstreamProxy | None) -> None:
        self._trust, self._dns_servers, self._proxy = trust, dns_servers, proxy
        self._idle: dict[str, list[_Connection]] = {}

    async def send(self, method: str, url: str, headers: Headers, body: bytes | None) -> Answer:
        """Returns once the request is on its way. The caller must release the answer."""
        at = url.find("/", len("https://")) % (len(url) + 1)
        start, target = url[:at], url[at:] or "/"
        try:
            is_secure, host, port, authority = _origin(start)
        except ValueError:
            raise Unreachable("an address is not an http or https URL") from None
        proxy = self._proxy if self._proxy and self._proxy.carries(Destination(host, port)) else None
        if proxy and not is_secure:
            target, headers = start + target, [*headers, *proxy.headers()]
        lines = [f"{method} {target} HTTP/1.1", f"Host: {authority}", *(f"{name}: {value}" for name, value in headers)]
        lines += [] if body is None else [f"Content-Length: {len(body)}"]
        head = "\r\n".join(lines)
        if head.count("\n") >= len(lines) or head.count("\r") >= len(lines):
            raise Unreachable("a header holds a line break")
        idle = self._idle.setdefault(start, [])
        connection = self._reuse(idle) or await self._connect(idle, Destination(host, port), is_secure, proxy)
        if connection.transport.is_closing():
            raise Unreachable(f"{host} closed the connection")
        connection.answer = answer = Answer(connection, None if is_secure else proxy)
        connection.transport.writelines([f"{head}\r\n\r\n".encode(errors="surrogateescape"), body or b""])
        return answer

    async def exchange(
        self, method: str, url: str, headers: Headers, body: bytes | None, limit: int
    ) -> tuple[Answer, bytes]:
        """A request of our own. Reading stops once the reply has reached `limit`."""
        answer = await self.send(method, url, [*headers, ("User-Agent", "sandboxd")], body)
        try:
            await answer.opening()
            return answer, await answer.read_up_to(limit)
        finally:
            answer.release()

    async def fetch(self, method: str, url: str, headers: dict[str, str], body: str | None) -> tuple[int, bytes]:
        """A small reply, whole."""
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                sent = None if body is None else body.encode()
                answer, content = await self.exchange(method, url, [*headers.items()], sent, MAX_FETCH_BYTES)
                return answer.status, content
        except (BrokeOff, TimeoutError):
            raise Unreachable(f"{urlsplit(url).hostname} did not answer") from None

    def close(self) -> None:
        for idle in self._idle.values():
            for connection in idle:
                connection.transport.abort()

    @staticmethod
    def _reuse(idle: list[_Connection]) -> _Connection | None:
        while idle:
            connection = idle.pop()
            is_fresh = asyncio.get_running_loop().time() - connection.idle_since < KEEP_ALIVE_SECONDS
            if is_fresh and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(
        self, idle: list[_Connection], to: Destination, is_secure: bool, proxy: UpstreamProxy | None
    ) -> _Connection:
        loop, host, first_hop = asyncio.get_running_loop(), to.host, proxy or to
        try:
            addresses = await asyncio.to_thread(look_up, first_hop.host, self._dns_servers)
            for address in addresses[:-1]:
                with suppress(OSError):
                    sock = await _dial(address, first_hop.port, EARLY_CONNECT_SECONDS)
                    break
            else:
                sock = await _dial(addresses[-1], first_hop.port, CONNECT_SECONDS)
            if proxy and proxy.is_secure:
                sock = await secure(sock, proxy.host, self._trust)
            if proxy and is_secure:
                await _open_tunnel(sock, proxy, to)
            trust, name = (self._trust, host) if is_secure else (None, None)
            return (
                await loop.create_connection(lambda: _Connection(idle), sock=sock, ssl=trust, server_hostname=name)
            )[1]
        except ssl.SSLCertVerificationError as error:
            raise Unreachable(f"cannot trust the certificate of {host}: {error.verify_message}") from None
        except OSError as error:
            raise Unreachable(f"cannot reach {to}: {str(error) or 'it did not answer in time'}") from None


async def _dial(address: str, port: int, seconds: float) -> socket.socket:
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A model may be silent for as long as it likes, so only the kernel can tell that a peer is gone.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
    except BaseException:
        sock.close()
        raise
    return sock


async def _open_tunnel(sock: socket.socket, proxy: UpstreamProxy, to: Destination) -> None:
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            await ask_for_tunnel(proxy, to, partial(loop.sock_sendall, sock), partial(loop.sock_recv, sock, 4096))
    except BaseException:
        sock.close()
        raise
