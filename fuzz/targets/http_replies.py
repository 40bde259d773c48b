"""Whatever a server says to plain HTTP, its client gets one reply to a request, which llhttp reads as h11 does."""

from collections.abc import Iterator
from contextlib import suppress

import h11
import httptools

from fuzz.inputs import pieces
from fuzz.offline import Offline

WORDS = [
    *("\r\n", "\n", "HTTP/1.0 ", "HTTP/1.1 ", "100", "101", "103", "204", "304", "407", "0\r\n\r\n", "\r\n ", ", "),
    *("Content-Length: 1\r\n", "Transfer-Encoding: chunked\r\n", "Upgrade: websocket\r\n", "Connection: close\r\n"),
]
# An input's first byte chooses one, which is sent twice.
_REQUESTS = [
    b"GET http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\n\r\n",
    b"GET http://ok.test/ HTTP/1.0\r\n\r\n",
    b"HEAD http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\n\r\n",
    b"PUT http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\nhi",
    b"GET http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
]

Reply = tuple[int, bytes]


def seeds() -> Iterator[bytes]:
    for reply in (
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi",
        b"HTTP/1.0 200 OK\r\nA: b\r\n c\r\n\r\nuntil the end",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nA: b\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x81\x00",
    ):
        yield from (bytes([number]) + reply for number in range(len(_REQUESTS)))


def check(data: bytes) -> None:
    if data:
        request, said = _REQUESTS[data[0] % len(_REQUESTS)], data[1:]
        # Only the first: what a server says late is rightly taken for its next reply.
        assert _replies(request, [said])[:1] == _replies(request, pieces(said))[:1]


def _replies(request: bytes, said: list[bytes]) -> list[Reply]:
    offline = Offline(replies=said)
    heard = offline.converse(offline.firewall._serve_proxy, [request, request])
    assert heard, "the client was told nothing"
    replies = _as_h11_reads(request, heard)
    if not request.startswith(b"HEAD"):  # llhttp's binding cannot be told of one
        theirs = _AsLlhttpReads(heard).replies
        assert theirs[: len(replies)] == replies[: len(theirs)] and len(theirs) <= 2
    return replies


def _as_h11_reads(request: bytes, heard: bytes) -> list[Reply]:
    """Those that are whole."""
    http, replies = h11.Connection(h11.CLIENT, 1 << 20), list[Reply]()
    http.receive_data(heard)
    upgrade = [("Upgrade", "websocket")] * (b"Upgrade" in request)
    for _ in range(2):
        http.send(h11.Request(method=request.split()[0], target="/", headers=[("Host", "ok.test"), *upgrade]))
        http.send(h11.EndOfMessage())
        status, body = 0, b""
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event in (h11.NEED_DATA, h11.PAUSED):
                return replies
            status, body = getattr(event, "status_code", status), body + getattr(event, "data", b"")
        replies.append((status, body))
        if http.their_state is not h11.DONE:
            break
        http.start_next_cycle()
    assert not http.trailing_data[0], "there is more than was asked for"
    return replies


class _AsLlhttpReads:
    """Up to the first that it refuses."""

    def __init__(self, heard: bytes) -> None:
        self.replies, self._body = list[Reply](), b""
        self._parser = httptools.HttpResponseParser(self)
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parser.feed_data(heard)

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.replies.append((status, self._body))
        self._body = b""
