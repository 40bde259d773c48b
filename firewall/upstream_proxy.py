"""A company's proxy, through which everything that a run sends must leave. No I/O."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Self
from urllib.parse import unquote_to_bytes, urlsplit

from msgspec import Struct

from firewall.names import Destination, is_address, parse_host

MAX_REPLY_BYTES = 65536
_EXPECTED = "expected http(s)://[USER:PASSWORD@]HOST[:PORT], with special characters in the password percent-encoded"


class UpstreamProxy(Struct, frozen=True):
    host: str
    port: int
    authorization: str | None
    no_proxy: list[str]
    is_secure: bool = False  # it is itself reached over TLS

    @classmethod
    def parse(cls, text: str, no_proxy: list[str]) -> Self:
        """Its errors never quote the text, which may hold a password."""
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            host, port = parse_host(url.hostname or ""), url.port or (443 if url.scheme == "https" else 80)
        except ValueError:
            raise ValueError(_EXPECTED) from None
        if url.scheme not in ("http", "https") or url.path.strip("/") or url.query or url.fragment:
            raise ValueError(_EXPECTED)
        user = unquote_to_bytes(f"{url.username}:{url.password or ''}")
        authorization = f"Basic {base64.b64encode(user).decode()}" if url.username else None
        return cls(host, port, authorization, no_proxy, url.scheme == "https")

    def __repr__(self) -> str:  # never the password
        return f"the upstream proxy {Destination(self.host, self.port)}"

    def carries(self, to: Destination) -> bool:
        """As curl reads NO_PROXY: a name covers its subdomains, and a range only addresses given as such."""
        if to.host == "localhost" or (is_address(to.host) and ip_address(to.host).is_loopback):
            return False
        return not any(_exempts(entry.lower().removesuffix(f":{to.port}"), to.host) for entry in self.no_proxy)

    def headers(self) -> list[tuple[str, str]]:
        return [("Proxy-Authorization", self.authorization)] if self.authorization else []

    def connect_request(self, to: Destination) -> bytes:
        """By name, since the proxy may filter by it and this machine may be unable to resolve it."""
        headers = "".join(f"{name}: {value}\r\n" for name, value in self.headers())
        return f"CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{headers}\r\n".encode()

    def read_reply(self, data: bytes, is_last: bool) -> bytes | None:
        """What followed a success; None if more is needed. Raises OSError if there is no tunnel."""
        if not (end := re.search(rb"\n\r?\n", data)):
            if is_last or len(data) > MAX_REPLY_BYTES:
                raise OSError(f"{self} gave no answer")
            return None
        status = re.match(rb"HTTP/1\.[01] ([0-9]{3})", data)
        if not status or not status[1].startswith(b"2"):
            raise OSError(self.refusal(int(status[1]) if status else 0))
        return data[end.end() :]

    def refusal(self, status: int) -> str:
        """In place of the proxy's own page, which may quote our request, password and all."""
        return f"{self} answered {status}" + (": check its user and password" if status == 407 else "")


def is_proxys_own(status: int, headers: Iterable[tuple[bytes, bytes]]) -> bool:
    """Of a reply to plain HTTP."""
    return status == 407 or any(name.lower() == b"x-squid-error" for name, _ in headers)


def _exempts(entry: str, host: str) -> bool:
    if is_address(host):
        with suppress(ValueError):
            return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    return entry == "*" or f".{host}".endswith(f".{entry.removeprefix('*').strip('.')}")
