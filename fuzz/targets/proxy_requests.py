"""Only allowed hosts are dialled, llhttp reads in what is sent on what h11 does, and cuts change nothing."""

import re
from collections.abc import Iterator
from contextlib import suppress

import httptools

from firewall.hello import server_name
from firewall.names import parse_authority
from fuzz.inputs import pieces
from fuzz.offline import Offline, is_allowed
from fuzz.targets.client_hello import hello

WORDS = [
    *("\r\n", "\n", "CONNECT ", "HEAD ", "OPTIONS * ", " HTTP/1.0", "http://", "https://", "@", "[::1]", ":80", ":443"),
    *("ok.test", "no.ok.test", "other.test", "raw.test:22", "Host: ", "Content-Length: 1\r\n", "0\r\n\r\n"),
    *("Transfer-Encoding: chunked\r\n", "Expect: 100-continue\r\n", "Upgrade: websocket\r\n", "Connection: close\r\n"),
]


def seeds() -> Iterator[bytes]:
    for start in (b"", b"CONNECT ok.test:80 HTTP/1.1\r\n\r\n"):
        head = b" http://ok.test/a?b HTTP/1.1\r\nHost: ok.test\r\n"
        yield start + (b"GET" + head + b"\r\n") * 2
        yield start + b"GET" + head + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        yield start + b"PUT" + head + b"Content-Length: 2\r\n\r\nhi" + b"GET http://a.ok.test HTTP/1.0\r\n\r\n"
        yield start + b"POST" + head + b"Transfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nA: b\r\n\r\n"
    yield b"CONNECT raw.test:22 HTTP/1.0\n\nSSH-2.0"
    yield b"CONNECT ok.test:443 HTTP/1.1\r\nHost: ok.test\r\n\r\n" + hello("ok.test")


def check(data: bytes) -> None:
    assert _outcome([data]) == _outcome(pieces(data))


def _outcome(said: list[bytes]) -> object:
    offline, passed_on = Offline(), []
    reply = offline.converse(offline.firewall._serve_proxy, said)
    for to, site in offline.dialled:
        assert is_allowed(*to)
        assert not site.tunnelled or to.port == 22 or server_name(site.tunnelled) == to.host
        hosts = [dict(request.headers)[b"host"] for request, _ in site.requests]
        assert all(parse_authority(host.decode())[0] == to.host for host in hosts)
        assert (theirs := _Hosts(site.heard).found) == hosts[: len(theirs)]
        passed_on.append((to, site.tunnelled, site.requests))
    return re.findall(rb"(?m)^HTTP/1.1 (\d+)", reply), passed_on


class _Hosts:
    """Of the requests that llhttp finds, up to the first that it refuses."""

    def __init__(self, data: bytes) -> None:
        self.found: list[bytes] = []
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            httptools.HttpRequestParser(self).feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.found += [value] * (name.lower() == b"host")
