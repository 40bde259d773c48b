"""The proxy's connections to a provider."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from firewall.lookup import look_up

CONNECT_SECONDS = 30
FETCH_SECONDS = 30
KEEP_ALIVE_SECONDS = 50  # under the minute after which load balancers drop an idle connection
MAX_FETCH_BYTES = 1 << 20

Headers = list[tuple[str, str]]
Fetch = Callable[[str, str, dict[str, str], str | None], Awaitable[tuple[int, bytes]]]


class Unreachable(Exception):
    """The request was never sent, so it cost nothing."""


class BrokeOff(Exception):
    pass


class _Resolver(AbstractResolver):
    def __init__(self, dns_servers: Sequence[str]) -> None:
        self._dns_servers = dns_servers

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return [
            ResolveResult(
                hostname=host,
                host=address,
                port=port,
                family=socket.AF_INET6 if ":" in address else socket.AF_INET,
                proto=0,
                flags=socket.AI_NUMERICHOST | socket.AI_NUMERICSERV,
            )
            for address in await asyncio.to_thread(look_up, host, self._dns_servers)
        ]

    async def close(self) -> None:
        pass


class Client:
    def __init__(self, trust: ssl.SSLContext, dns_servers: Sequence[str]) -> None:
        self._trust, self._dns_servers = trust, dns_servers
        self._session: aiohttp.ClientSession | None = None

    def _open(self) -> aiohttp.ClientSession:
        """A model may think for as long as it likes, so only connecting has a time limit."""
        connector = aiohttp.TCPConnector(
            ssl=self._trust, resolver=_Resolver(self._dns_servers), limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS
        )
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("User-Agent", "Accept", "Content-Type"),
        )

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Headers, body: bytes | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """aiohttp's own messages may quote what the provider sent, cut at any point, so they are replaced."""
        self._session = self._session or self._open()
        try:
            # A redirect is not followed, since the key would go with it.
            async with self._session.request(
                method, URL(url, encoded=True), headers=headers, data=body, allow_redirects=False
            ) as answer:
                yield answer
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", "it is not valid")
            raise Unreachable(f"cannot trust the certificate of {error.host}: {reason}") from None
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"cannot reach {error.host}:{error.port}: {error.os_error}") from None
        except aiohttp.ConnectionTimeoutError:
            raise Unreachable(f"cannot reach {URL(url).host} in {CONNECT_SECONDS} s") from None
        except aiohttp.ClientError as error:
            raise BrokeOff(f"the exchange with the provider broke off ({type(error).__name__})") from None

    async def fetch(self, method: str, url: str, headers: dict[str, str], body: str | None) -> tuple[int, bytes]:
        """A small reply, whole."""
        try:
            async with (
                asyncio.timeout(FETCH_SECONDS),
                self.request(
                    method, url, [*headers.items(), ("User-Agent", "sandboxd")], body.encode() if body else None
                ) as answer,
            ):
                return answer.status, await read_up_to(answer, MAX_FETCH_BYTES)
        except (BrokeOff, TimeoutError):
            raise Unreachable(f"{URL(url).host} did not answer") from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()


async def read_up_to(answer: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    while len(body) < limit and (chunk := await answer.content.readany()):
        body += chunk
    return bytes(body)
