"""The one way out: decide by the rules, resolve, guard the address, record, and dial that address."""

import errno
import itertools
import os
import select
import socket
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from msgspec import Struct

from firewall.addresses import AddressGuard
from firewall.askers import Askers
from firewall.canaries import CanaryWatch
from firewall.connecting import ask_for_tunnel
from firewall.events import ConnectionClosed, NameLookedUp, NetworkVerdict, Sink, Via
from firewall.limits import Holding
from firewall.lookup import look_up
from firewall.names import Destination, is_address
from firewall.policy import FirewallPolicy
from firewall.reactor import Reactor, Stream
from firewall.rules import WEB_PORTS, Rules, Verdict
from firewall.upstream_proxy import UpstreamProxy

CONNECT_SECONDS = 15
# An address with others behind it in line gets less, so that a broken IPv6 route costs little.
EARLY_CONNECT_SECONDS = 2
RESOLUTION_SECONDS = 30
MAX_REMEMBERED = 4096

_NONBLOCKING_TCP = int(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

# Blocks while it puts TLS over a connection to the named proxy, and returns a socket that speaks through that.
Secure = Callable[[socket.socket, str], socket.socket]


class Route(Struct, frozen=True):
    """The verdict on a destination and, if it allows, the addresses that passed the guard."""

    to: Destination
    verdict: Verdict
    addresses: list[str] = []
    lookup_error: str | None = None
    through: UpstreamProxy | None = None  # then the addresses are its own


class Upstream:
    """A connection outwards and its byte counts."""

    __slots__ = ("address", "early", "error", "number", "received", "sent", "statuses", "stream", "to")

    def __init__(self, number: int, to: Destination, address: str, stream: Stream) -> None:
        self.number, self.to, self.address, self.stream = number, to, address, stream
        self.sent = self.received = 0
        self.error: str | None = None
        self.statuses: list[int] = []
        self.early = b""  # what the far side said along with an upstream proxy's answer


class Unreachable(OSError):
    """An allowed destination did not resolve or did not answer."""


class Gate:
    def __init__(
        self,
        reactor: Reactor,
        policy: FirewallPolicy,
        sink: Sink,
        askers: Askers,
        secure: Secure | None,
        lives: Mapping[str, int],
    ) -> None:
        """`lives` has, for each container, a descriptor that becomes readable when it ends."""
        self._lives = lives
        self.reactor, self.askers = reactor, askers
        self.holding = Holding()
        self.canaries = CanaryWatch(policy.canaries, sink)
        self._secure, self._mirrors = secure, policy.mirrors
        self.rules = Rules(policy)
        self._guard = AddressGuard(policy.allow_addresses)
        self._dns_servers = policy.dns_servers
        self._proxy = policy.upstream_proxy
        self._sink = sink
        self._numbers = itertools.count(1)
        self._routes: dict[Destination, tuple[float, Route]] = {}
        self._resolving: dict[Destination, Callable[[], Awaitable[Route]]] = {}

    async def route(self, to: Destination) -> Route:
        if (known := self._routes.get(to)) and known[0] > self.reactor.now:
            return known[1]
        verdict = self.rules.decide(to)
        if not verdict:  # before the lookup, which would carry the name out
            if verdict.fix and is_address(to.host) and not verdict.rule and self._guard.objection(to.host):
                verdict = Verdict(False, verdict.reason, fix=f"{verdict.fix} --allow-addresses {to.host}")
            return Route(to, verdict)
        if addresses := self.rules.nearby(to):
            return Route(to, verdict, addresses)
        if to not in self._resolving:
            self.canaries.check(to.host.encode(), "a host name")
            self._sink(NameLookedUp(to.host))
            self._resolving[to] = self.reactor.in_thread(lambda: self._resolve(to, verdict))
        route = await self._resolving[to]()
        self._resolving.pop(to, None)
        if len(self._routes) >= MAX_REMEMBERED:
            self._routes.clear()
        if not route.lookup_error:
            self._routes[to] = self.reactor.now + RESOLUTION_SECONDS, route
        return route

    def _resolve(self, to: Destination, verdict: Verdict) -> Route:
        proxy = self._proxy if self._proxy and self._proxy.carries(to) else None
        objection = partial(self._guard.objection, may_be_private=str(to) in self._mirrors)
        try:
            if proxy and not (is_address(to.host) and objection(to.host)):
                return Route(to, verdict, look_up(proxy.host, self._dns_servers), through=proxy)
            addresses = look_up(to.host, self._dns_servers)
        except OSError as error:
            return Route(to, verdict, lookup_error=str(error))
        if passed := [address for address in addresses if not objection(address)]:
            return Route(to, verdict, passed)
        first = addresses[0]
        what = "it is" if is_address(to.host) else f"it resolves to {first},"
        reason = f"{what} {self._guard.objection(first)}"
        return Route(to, Verdict(False, reason, verdict.rule, f"--allow-addresses {first}"))

    def record(
        self,
        via: Via,
        host: str,
        port: int | None,
        verdict: Verdict,
        connection: int | None = None,
        request: str | None = None,
    ) -> None:
        if via == "dns" or not verdict.allowed:
            self.canaries.check(
                f"{host} {verdict.reason if not request else ''}".encode(errors="replace"), "a host name"
            )
        self._sink(
            NetworkVerdict(
                via, host, port, verdict.allowed, verdict.reason, verdict.rule, verdict.fix, connection, request
            )
        )

    async def dial(self, via: Via, route: Route, request: str | None = None) -> Upstream:
        """Record an allowing verdict, then act on it."""
        to, number = route.to, next(self._numbers)
        self.record(via, to.host, to.port, route.verdict, number, request)
        problem = route.lookup_error
        for address in tuple(route.addresses):
            is_last = address == route.addresses[-1]
            try:
                self._check_alive(to.host)
                stream = await self._connect(address, (route.through or to).port, is_last)
            except OSError as error:
                problem = f"cannot connect to {route.through or address}: {error.strerror}"
                if error.errno == errno.ECANCELED:
                    break
                continue
            if address != route.addresses[0]:
                route.addresses.sort(key=address.__ne__)
            try:
                self._check_alive(to.host)
                if route.through and route.through.is_secure:
                    stream = await self._secured(stream, route.through)
                upstream = Upstream(number, to, address, stream)
                if route.through and via != "http":  # a proxy takes plain HTTP request by request
                    stream.expire_in(2 * CONNECT_SECONDS)
                    upstream.early = await ask_for_tunnel(route.through, to, stream.send, stream.receive)
                    stream.expire_in(None)
                return upstream
            except OSError as error:
                stream.close()
                problem = error.strerror or str(error)
                break
        self._sink(ConnectionClosed(number, to.host, to.port, None, 0, 0, problem))
        raise Unreachable(problem)

    def _check_alive(self, host: str) -> None:
        """The engine gives a stopped container's address to the next one."""
        if host in self._lives:
            life = select.poll()
            life.register(self._lives[host], select.POLLIN)
            if life.poll(0):
                raise OSError(errno.EHOSTDOWN, f"the container {host} has stopped")

    async def _connect(self, address: str, port: int, is_last: bool) -> Stream:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        sock = socket.SocketType(family, _NONBLOCKING_TCP)
        stream = Stream(self.reactor, sock)
        stream.is_drained = True
        try:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.expire_in(CONNECT_SECONDS if is_last else EARLY_CONNECT_SECONDS)
            if port in WEB_PORTS:  # we speak first there, so the handshake's last ACK can ride with those bytes
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
            code = sock.connect_ex((address, port))
            if code == errno.EINPROGRESS:
                await stream.writable()
                code = stream.has_ended and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        except OSError:
            stream.close()
            raise
        stream.expire_in(None)
        return stream

    async def _secured(self, stream: Stream, proxy: UpstreamProxy) -> Stream:
        assert self._secure
        handshake = partial(self._secure, socket.socket(fileno=stream.detach()), proxy.host)
        return Stream(self.reactor, await self.reactor.in_thread(handshake)())

    def hang_up(self, upstream: Upstream) -> None:
        upstream.stream.close()
        outcome = upstream.address, upstream.sent, upstream.received, upstream.error, upstream.statuses
        self._sink(ConnectionClosed(upstream.number, upstream.to.host, upstream.to.port, *outcome))
