"""The real firewall with no sockets: its peers are lists of bytes, and nothing is looked up or dialled."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import h11

from firewall.gate import Upstream
from firewall.policy import FirewallPolicy
from firewall.reactor import Reactor
from firewall.server import Extras, Firewall, Listeners

MAX_TURNS = 100_000
POLICY = FirewallPolicy(allowed=["ok.test", "=raw.test:22"], blocked=["no.ok.test"])


class _Inert:
    """Any socket. It takes every call, and has nothing to read."""

    def __getattr__(self, _: str) -> Callable[..., tuple[str, int]]:
        return lambda *_: ("", 1)

    def recv(self, *_: object) -> bytes:
        raise BlockingIOError


class Turns(Reactor):
    def __init__(self) -> None:
        self.ready, self.now = deque(), 0.0

    def in_thread(self, work: Callable[[], Any]) -> Any:
        async def result() -> Any:
            return work()

        return result

    def finish(self) -> None:
        for _ in range(MAX_TURNS):
            self._run_ready()
            if not self.ready:
                return
        raise AssertionError("the connection never ends")


class Peer(_Inert):
    """A stream, and its socket, that says these pieces and then ends."""

    def __init__(self, turns: Turns, pieces: Iterable[bytes] = ()) -> None:
        self.pieces, self.heard, self.is_shut = deque(pieces), b"", False
        self.socket, self.pause, self.readable = self, turns.pause, turns.pause

    async def receive(self, _: int = 0) -> bytes:
        return self.pieces.popleft() if self.pieces else b""

    async def send(self, data: bytes) -> None:
        self.heard += data

    def shutdown(self, _: int = 0) -> None:
        self.is_shut = True

    close = shutdown


class Site(Peer):
    """Answers each request once it is whole."""

    def __init__(self, turns: Turns) -> None:
        super().__init__(turns)
        self.requests: list[tuple[h11.Request, bytearray]] = []
        self.tunnelled = b""
        self._http = h11.Connection(h11.SERVER)

    async def send(self, data: bytes) -> None:
        self.heard += data
        if data:
            self._http.receive_data(data)

    async def receive(self, _: int = 0) -> bytes:
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Request):
                self.requests.append((event, bytearray()))
            elif isinstance(event, h11.Data):
                self.requests[-1][1].extend(event.data)
            elif self.is_shut:
                return b""
            else:
                await self.pause()
        self._http = h11.Connection(h11.SERVER)
        return b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


class Offline:
    def __init__(self, policy: FirewallPolicy = POLICY, replies: list[bytes] | None = None) -> None:
        """With `replies`, each server says those pieces, whatever it is asked."""
        self.turns, self.events, self._replies = Turns(), list[Any](), replies
        self.dialled: list[tuple[Any, Any]] = []
        with patch("firewall.server.Reactor", lambda: self.turns):
            self.firewall = Firewall(Listeners(*[_Inert()] * 4, [], {}), policy, self.events.append, Extras())
        self.firewall._gate.dial, self.firewall._tunnels.join = self._dial, self._join

    def converse(self, serve: Callable[[Any], Any], pieces: Iterable[bytes]) -> bytes:
        """What a client that says this is told."""

        async def attend() -> None:
            with suppress(OSError):
                await serve(client)
            has_ended.append(True)

        client, has_ended = Peer(self.turns, pieces), list[bool]()
        self.turns.spawn(attend())
        with patch("firewall.gate.look_up", lambda *_: ["203.0.113.9"]):
            self.turns.finish()
        assert has_ended, "its tasks wait for each other"
        return client.heard

    async def _dial(self, via: str, route: Any, request: str | None = None) -> Upstream:
        site = Site(self.turns) if self._replies is None else Peer(self.turns, filter(None, self._replies))
        self.dialled.append((route.to, site))
        return Upstream(len(self.dialled), route.to, "", site)

    async def _join(self, client: Peer, upstream: Any, early: bytes = b"") -> None:
        upstream.stream.tunnelled = early + b"".join(client.pieces)


def is_allowed(host: str, port: int | None = None) -> bool:
    """POLICY, said another way."""
    if host == "raw.test":
        return port in (None, 22)
    return f".{host}".endswith(".ok.test") and not f".{host}".endswith(".no.ok.test") and port in (None, 80, 443)
