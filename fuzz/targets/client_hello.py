"""The name read from a ClientHello is OpenSSL's, however the hello is cut into packets or records."""

import ssl
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from firewall.hello import Incomplete, server_name
from firewall.names import parse_host
from fuzz.inputs import pieces

WORDS = ["\x16\x03\x01", "\0\0\0\x0c\0\x0a\0\0\x07ok.test"]

_SERVER, _heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), list[str | None]()
_SERVER.sni_callback = lambda _, name, __: _heard.append(name)


def hello(name: str | None, newest: ssl.TLSVersion = ssl.TLSVersion.TLSv1_3) -> bytes:
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname, context.maximum_version = False, newest
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def seeds() -> Iterator[bytes]:
    for name in ("ok.test", "A.b-c.OK.test", None):
        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            yield (whole := hello(name, version))
            yield _in_records(whole[5:])


def check(data: bytes) -> None:
    ours = _read(data)
    assert next((each for each in map(_read, accumulate(pieces(data))) if each is not Incomplete), Incomplete) == ours
    if ours in (Incomplete, ValueError):
        return
    assert ours is None or parse_host(ours) == ours
    if len(data) == 5 + int.from_bytes(data[3:5]):
        assert _read(_in_records(data[5:])) == ours
    _heard.clear()
    (received := ssl.MemoryBIO()).write(data)
    with suppress(ssl.SSLError):
        _SERVER.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
    for theirs in _heard:
        assert (theirs and parse_host(theirs)) == ours


def _read(data: bytes) -> object:
    try:
        return server_name(data)
    except Incomplete:
        return Incomplete
    except ValueError:
        return ValueError


def _in_records(message: bytes) -> bytes:
    return b"".join(b"\x16\x03\x01" + len(each).to_bytes(2) + each for each in pieces(message))
