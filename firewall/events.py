"""What a firewall reports."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from firewall.alerts import Alert

Via = Literal["dns", "connect", "transparent", "http", "https", "host-port"]
RESET = "the connection was reset"  # which is how many end, so it is no failure to report


class Witnessed(Struct, frozen=True, kw_only=True, omit_defaults=True):
    tool: str | None = None  # its key in the policy, if a tool did this and not the agent. The daemon sets it


class NetworkVerdict(Witnessed, tag="network.verdict", frozen=True):
    """One decision: on a lookup, a tunnel, or a request that is plain HTTP or inspected."""

    via: Via
    host: str
    port: int | None
    allowed: bool
    reason: str
    rule: str | None = None
    fix: str | None = None
    connection: int | None = None
    request: str | None = None


class NameLookedUp(Witnessed, tag="network.lookup", frozen=True):
    """An allowed name is about to be resolved outside, whatever then becomes of the connection."""

    host: str


class HostAsked(Witnessed, tag="network.asked", frozen=True):
    """One of the first programs to look a host up or dial it. A program chooses its own name."""

    host: str
    program: str


class ConnectionClosed(Witnessed, tag="network.closed", frozen=True):
    """The end of a connection that an allowing verdict led to."""

    connection: int
    host: str
    port: int
    address: str | None
    sent: int
    received: int
    error: str | None = None
    statuses: list[int] = []  # of the replies to its plain HTTP requests, in order


FirewallEvent = NetworkVerdict | NameLookedUp | HostAsked | ConnectionClosed | Alert
Sink = Callable[[FirewallEvent], None]
