"""The server name in a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3). No I/O."""

from functools import lru_cache

from firewall.names import parse_host

MAX_HELLO_BYTES = 65536
# The alert that tells a TLS client "access denied".
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"

_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME = b"\0\0"
_MAX_RECORDS = 64


class Incomplete(Exception):
    """More bytes are needed."""


def looks_like_tls(data: bytes) -> bool:
    """Any record type counts: a server may skip an alert that comes before the hello."""
    return 20 <= data[0] <= 24


def server_name(data: bytes) -> str | None:
    """Raises ValueError for anything that a server might read differently."""
    hello = _first_handshake(data)
    at = 34  # past the version and the random
    for width in (1, 2, 1):  # session id, cipher suites, compression methods
        at += width + int.from_bytes(hello[at : at + width])
    if at == len(hello):
        return None
    if at + 2 + int.from_bytes(hello[at : at + 2]) != len(hello):
        raise ValueError("its TLS ClientHello is malformed")
    at += 2
    name = None
    while at + 4 <= len(hello):
        start = at + 4
        end = start + (hello[at + 2] << 8 | hello[at + 3])
        if hello.startswith(_SERVER_NAME, at):
            if name is not None:
                raise ValueError("its TLS ClientHello names two servers")
            name = _only_name(hello[start:end])
        at = end
    if at != len(hello):
        raise ValueError("its TLS ClientHello is malformed")
    return name


@lru_cache(1024)
def _only_name(extension: bytes) -> str:
    name = extension[5:]
    if extension[:5] != (len(name) + 3).to_bytes(3)[1:] + b"\0" + len(name).to_bytes(2):
        raise ValueError("its TLS ClientHello does not name exactly one server")
    return parse_host(name.decode("latin-1"))


def _first_handshake(data: bytes) -> bytes:
    """The body of the first handshake message, which may span records."""
    message, at = b"", 0
    for _ in range(_MAX_RECORDS):
        if at < len(data) and data[at] != _HANDSHAKE:
            raise ValueError("it did not start with a TLS handshake")
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if end > MAX_HELLO_BYTES:
            break
        if end > len(data):
            raise Incomplete
        message += data[at + 5 : end]
        at = end
        size = int.from_bytes(message[1:4])
        if len(message) >= 4 + size:
            if message[0] != _CLIENT_HELLO:
                raise ValueError("it did not start with a TLS ClientHello")
            return message[4 : 4 + size]
    raise ValueError(f"its TLS ClientHello is over {MAX_HELLO_BYTES} bytes or {_MAX_RECORDS} records")
