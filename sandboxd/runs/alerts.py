"""Alerts that come from a pattern of events, and not from any one. No I/O."""

from collections import Counter, deque
from collections.abc import Iterator
from datetime import datetime, timedelta

from firewall.alerts import Alert
from firewall.events import ConnectionClosed, NetworkVerdict
from proxy.llm.events import ModelCallRefused
from proxy.mcp.events import ToolCallEnded
from sandboxd.audit.events import CallRefused
from sandboxd.policy.operator import Alerts
from sandboxd.records.events import Event

BURST = timedelta(seconds=10)
QUIET = timedelta(minutes=1)  # after one alert for a burst
MAX_HOSTS = 1000
_ANYWHERE = "other hosts"


class Patterns:
    def __init__(self, thresholds: Alerts) -> None:
        self._refusals: deque[datetime] = deque(maxlen=thresholds.refusals)
        self._quiet_until: datetime | None = None
        self._most_bytes = thresholds.upload.bytes
        self._surplus: Counter[str] = Counter()

    def alerts_in(self, events: list[tuple[datetime, Event]]) -> Iterator[Alert]:
        for time, event in events:
            if isinstance(event, ConnectionClosed):
                if event.sent > event.received and event.host != "localhost":
                    yield from self._count_upload(event)
            elif _is_refusal(event):
                yield from self._count_refusal(time)

    def _count_refusal(self, time: datetime) -> Iterator[Alert]:
        recent = self._refusals
        recent.append(time)
        if len(recent) == recent.maxlen and time - recent[0] <= BURST and time >= (self._quiet_until or time):
            self._quiet_until = time + QUIET
            yield Alert("refusals", f"{len(recent)} refusals within {BURST.seconds} seconds")

    def _count_upload(self, event: ConnectionClosed) -> Iterator[Alert]:
        """Builds download. What counts is how much more a connection sent than it received, over all hosts."""
        surplus = self._surplus
        surplus[event.host if event.host in surplus or len(surplus) < MAX_HOSTS else _ANYWHERE] += (
            event.sent - event.received
        )
        if (total := surplus.total()) >= self._most_bytes:
            self._most_bytes = 10 * total
            yield Alert("upload", f"{total / (1 << 20):,.1f} MiB were uploaded, most to {surplus.most_common(1)[0][0]}")


def _is_refusal(event: Event) -> bool:
    if isinstance(event, CallRefused):
        return not event.call.startswith("io_uring")  # every Node process tries it
    if isinstance(event, ToolCallEnded):
        return event.verdict == "denied"
    return not event.allowed if isinstance(event, NetworkVerdict) else isinstance(event, ModelCallRefused)
