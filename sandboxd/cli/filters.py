"""Which events `sandboxd logs` prints."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from typing import Any

from sandboxd.cli import views
from sandboxd.errors import Refusal

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_DAY = timedelta(days=1)


@dataclass
class Filter:
    """An event must meet every condition, and any one of a condition's values."""

    types: list[str]
    verdict: str | None
    hosts: list[str]
    since: datetime | time | None
    until: datetime | time | None
    text: str | None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def passes(self, event: dict[str, Any]) -> bool:
        if (self.since or self.until) and not self._is_in_time(views.time_of(event)):
            return False
        if self.types and not any(f"{event['type']}.".startswith(f"{name}.") for name in self.types):
            return False
        if self.verdict and views.verdict_of(event) != self.verdict:
            return False
        if self.hosts and not any(f".{event.get('host', '')}".lower().endswith(f".{host}") for host in self.hosts):
            return False
        return not self.text or any(self.text.casefold() in text.casefold() for text in _texts(event))

    def _is_in_time(self, moment: datetime | None) -> bool:
        if not moment:
            return False
        self.since, self.until = since, until = _dated(self.since, moment), _dated(self.until, moment)
        return (since or moment) <= moment <= (until or moment)


def _texts(event: dict[str, Any]) -> Iterator[str]:
    """The line as it is shown, then the values that it leaves out or quotes."""
    yield views.event_line(event)
    for name, value in event.items():
        if name not in views.ENVELOPE:
            yield " ".join(map(str, value)) if isinstance(value, list) else str(value)


def _dated(bound: datetime | time | None, start: datetime) -> datetime | None:
    """A time of day is the one nearest to the run's start, which may be across midnight."""
    if not isinstance(bound, time):
        return bound
    same_day = datetime.combine(start.date(), bound, bound.tzinfo or UTC)
    return min((same_day - _DAY, same_day, same_day + _DAY), key=lambda moment: abs(moment - start))


def parse_time(flag: str, text: str | None) -> datetime | time | None:
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        if re.match(r"\d\d?:", text):
            return time.fromisoformat(text if text[2:3] == ":" else f"0{text}")
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise Refusal(f"{flag} {text!r} is not a time; write 14:05:30 or 2026-03-01T14:05 (both UTC), or 10m for ago")
