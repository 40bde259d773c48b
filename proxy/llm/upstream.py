"""The proxy's connections to providers."""

import asyncio
import socket
import ssl
from collections.abc import Sequence

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult

from firewall.lookup import look_up

CONNECT_SECONDS = 30
KEEP_ALIVE_SECONDS = 50  # under the minute after which load balancers drop an idle connection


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


def open_session(trust: ssl.SSLContext, dns_servers: Sequence[str]) -> aiohttp.ClientSession:
    """A model may think for as long as it likes, so only connecting has a time limit."""
    connector = aiohttp.TCPConnector(
        ssl=trust, resolver=_Resolver(dns_servers), limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS
    )
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("User-Agent", "Accept", "Content-Type"),
    )
