"""Hosts and ports. A name is checked and folded once; that one value is matched, resolved and recorded."""

import ipaddress
import re
from functools import lru_cache
from typing import NamedTuple

MAX_NAME_LENGTH = 253

# The last label starts with a letter, or resolvers would read "0x7f.1" as an address.
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}")
_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f.]*:[0-9A-Fa-f:.]*)\]|([^:\[\]]*))(?::([0-9]{1,5}))?")


class Destination(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{bracketed(self.host)}:{self.port}"


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def is_address(host: str) -> bool:
    """Whether a host that `parse_host` returned is an IP address."""
    return ":" in host or host.rpartition(".")[2].isdigit()


def parse_host(text: str) -> str:
    """A host name in lower case with no trailing dot, or an IP address in its usual spelling."""
    if text.isascii() and "%" not in text:
        name = text.lower().removesuffix(".")
        if len(name) <= MAX_NAME_LENGTH and _NAME.fullmatch(name):
            return name
        try:
            return str(ipaddress.ip_address(text))
        except ValueError:
            pass
    raise ValueError(f"{text[:80]!a} is not a host name or an IP address")


@lru_cache(1024)
def parse_authority(text: str) -> tuple[str, int | None]:
    """Split `host`, `host:port` or `[address]:port`."""
    parts = _AUTHORITY.fullmatch(text)
    if not parts:
        raise ValueError(f"{text[:80]!a} is not HOST or HOST:PORT")
    address, name, digits = parts.groups()
    port = int(digits) if digits else None
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"{port} is not a port from 1 to 65535")
    return parse_host(address or name), port
