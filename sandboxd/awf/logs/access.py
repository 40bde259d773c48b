"""A record's events as requests, and those as lines of access.log and audit.jsonl."""

from __future__ import annotations

import json
import re
from datetime import UTC, datetime

from sandboxd import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    Event = dict[str, Any]

# The addresses that AWF's agent and LLM proxy have, and one more. Here they only say who asked.
AGENT, TOOL, LLM_PROXY = "172.30.0.20", "172.30.0.21", "172.30.0.30"
NOWHERE = "-:-"
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
MAX_WAITING = 10_000  # requests on one connection; beyond it they are logged with no address or status
_SAME_LOOKUP_SECONDS = 1  # a resolver asks for both kinds of address, and may ask again
_MAX_LOOKUPS_REMEMBERED = 4096


class Request:
    """One line of either log. `decision` is Squid's, such as TCP_TUNNEL:HIER_DIRECT."""

    def __init__(self, time: float, client: str, host: str, method: str, url: str, status: int, decision: str) -> None:
        self.time, self.client, self.host, self.method, self.url = time, client, host, method, url
        self.status, self.decision = status, decision
        self.client_port, self.destination, self.protocol, self.user_agent = "0", NOWHERE, "1.1", "-"
        self.reason = ""  # the firewall's own, which Squid has no field for

    @property
    def is_allowed(self) -> bool:
        return not self.decision.startswith(("TCP_DENIED", "NONE"))

    @property
    def is_tunnel(self) -> bool:
        return self.method == "CONNECT"

    @property
    def domain(self) -> str:
        return split_port(self.url if self.is_tunnel else self.host)[0].lower() or "-"

    def squid_line(self) -> str:
        return (
            f"{self.time:.3f} {self.client}:{self.client_port} {self.host} {self.destination} {self.protocol} "
            f'{self.method} {self.status} {self.decision} {self.url} "{self.user_agent}"'
        )

    def audit_line(self) -> str:
        return json_line(
            "audit",
            self.time,
            "http_access",
            ts=self.time,  # which gh-aw and older releases of AWF read in place of `timestamp`
            client=self.client,
            host=self.host,
            dest=self.destination,
            method=self.method,
            status=self.status,
            decision=self.decision.partition(":")[0],
            url=self.url,
            sandboxd_reason=self.reason,  # gh-aw would search a plain `reason`, which can quote the agent, for errors
        )


def split_port(authority: str) -> tuple[str, str]:
    host, colon, port = authority.rpartition(":")
    return (host.strip("[]"), port) if colon and (port.isdigit() or port == "-") else (authority.strip("[]"), "-")


def seconds_of(timestamp: str) -> float:
    return round(datetime.fromisoformat(timestamp).timestamp(), 3)


def timestamp_of(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def json_line(schema: str, time: float, event: str, **fields: object) -> str:
    head = {"_schema": f"{schema}/v{__version__}", "timestamp": timestamp_of(time), "event": event}
    return json.dumps(head | fields, separators=(",", ":"))


def requests_in(events: Iterable[Event], is_wanted: Callable[[Event], bool] = bool) -> Iterator[Request]:
    """As in Squid, an allowed request comes when its connection closes, since only then is its fate known."""
    traffic = _Traffic(is_wanted)
    try:
        for event in events:
            try:  # noqa: SIM105  contextlib is slow to import
                yield from traffic.after(event)
            except MALFORMED:
                pass  # a saved record may have been edited
    except Exception:
        yield from traffic.unfinished()  # what was read before the record broke off still counts
        raise
    yield from traffic.unfinished()


class _Traffic:
    def __init__(self, is_wanted: Callable[[Event], bool]) -> None:
        self._is_wanted = is_wanted
        self._waiting: dict[tuple[object, ...], list[Request | None]] = {}  # None holds an unwanted one's place
        self._looked_up: dict[str, float] = {}

    def after(self, event: Event) -> Iterator[Request]:
        match event["type"]:
            case "network.verdict" if event["via"] == "dns":
                if self._is_new_refused_name(event) and self._is_wanted(event):
                    yield _request_of(event)
            case "network.verdict":
                request = _request_of(event) if self._is_wanted(event) else None
                waiting = self._waiting.setdefault(_connection(event), []) if event.get("connection") else None
                if waiting is not None and len(waiting) < MAX_WAITING:
                    waiting.append(request)
                elif request:
                    yield request
            case "network.closed":
                statuses = iter(event.get("statuses", ()))
                for request in self._waiting.pop(_connection(event), ()):
                    status = int(next(statuses, 0))
                    if request:
                        yield _finished(request, event, status)
            case "llm.call" if event.get("upstream"):  # AWF's LLM proxy goes out through Squid
                host, port = split_port(event["upstream"])
                verdict = event | {"via": "connect", "host": host, "port": port, "allowed": True}
                if self._is_wanted(verdict):
                    request = _request_of(verdict | {"reason": f"a model call to {event['provider']}"})
                    request.client, request.status = LLM_PROXY, 200 if event["status"] else 503
                    yield request

    def unfinished(self) -> Iterator[Request]:
        return (request for waiting in self._waiting.values() for request in waiting if request)

    def _is_new_refused_name(self, event: Event) -> bool:
        """A program that ignores the proxy variables is stopped at the lookup, and would otherwise leave no line."""
        name, time = event["host"], seconds_of(event["time"])
        if event["allowed"] or name.endswith(".arpa") or time - self._looked_up.get(name, 0) < _SAME_LOOKUP_SECONDS:
            return False
        if len(self._looked_up) >= _MAX_LOOKUPS_REMEMBERED:
            self._looked_up.clear()
        self._looked_up[name] = time
        return True


def _connection(event: Event) -> tuple[object, ...]:
    """Each jail's firewall has its own numbers."""
    return event.get("tool"), event["connection"], event["host"], event["port"]


def _request_of(verdict: Event) -> Request:
    via = verdict["via"]
    host = url = _authority(verdict["host"], verdict["port"])
    method, status, decision = "CONNECT", 200, "TCP_TUNNEL:HIER_DIRECT"
    if via == "dns":
        method = "DNS"
    elif via in ("http", "https"):
        method, _, path = (verdict.get("request") or "-").partition(" ")
        host = host.removesuffix(":80" if via == "http" else ":443")
        url, status, decision = f"{via}://{host}{path}" if verdict["host"] else "-", 0, "TCP_MISS:HIER_DIRECT"
    if not verdict["allowed"]:
        status, decision = 403, "TCP_DENIED:HIER_NONE"
    client = TOOL if verdict.get("tool") else AGENT
    request = Request(seconds_of(verdict["time"]), client, host, _quoted(method), _quoted(url), status, decision)
    request.reason = verdict["reason"]
    return request


def _finished(request: Request, closed: Event, status: int) -> Request:
    if not closed["address"]:
        request.status, request.decision = 503, request.decision.replace("HIER_DIRECT", "HIER_NONE")
    else:
        request.destination = _authority(closed["address"], closed["port"])
        request.status = status or request.status
    return request


def _authority(host: str, port: object) -> str:
    """Readers put hosts into Markdown as they are, and a refused lookup can hold any text."""
    if not (host.isascii() and host.replace(".", "").replace("-", "").isalnum()):
        is_address = ":" in host and not host.strip("0123456789abcdef:.")
        host = f"[{host}]" if is_address else _quoted(host, r"[^A-Za-z0-9._-]")
    return f"{host}:{_quoted(str(port))}" if port else host


def _quoted(text: str, unsafe: str = r"[^!#-~]") -> str:
    """One field of a line, whatever the agent put in it."""
    return re.sub(unsafe, lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), text) or "-"
