"""Orders events by time and folds their repetition, in bounded memory.

A model or tool call, or a pause, starts a new stretch. Within a stretch, events that are alike form a group: a
few different ones are listed one by one, and many become one row.
"""

import heapq
from collections import Counter
from datetime import datetime, timedelta
from typing import Any, Literal

from msgspec import Struct

from sandboxd.cli import views
from sandboxd.cli.output import printable

MAX_TEXT = 1000  # characters of one event
MAX_EXAMPLES = 10  # different events in a group that is not folded, and examples in one that is
MAX_GROUPS = 100  # of each level in a stretch. Beyond that, events are alike if their type is
MAX_ROWS = 10_000  # of each level
MAX_CHARACTERS = 4 << 20  # likewise
WINDOW = 20_000  # events that wait for earlier ones from another service's batch
PAUSE = timedelta(seconds=5)
LONGEST_STRETCH = timedelta(minutes=5)

# From the most needed to the least. Each has its own allowance, so a flood of one cannot push out another.
Level = Literal["milestone", "alert", "warning", "info"]
LEVELS: tuple[Level, ...] = ("milestone", "alert", "warning", "info")
_MILESTONES = ("run.started", "run.ended", "workspace.settled", "budget.daily")
_DIVIDERS = ("llm.request", "llm.call", "tool.", "mcp.", "run.")
_ALIKE_BY = ("program", "host", "port", "via", "kind", "endpoint", "tree")


class Row(Struct):
    time: datetime
    seq: int  # the line of its first event
    type: str
    level: Level
    text: str
    until: datetime
    count: int = 1
    examples: list[str] = []  # if it stands for many different events


class _Group:
    def __init__(self, first: Row, subject: str) -> None:
        self._first, self._subject = first, subject
        self._count, self._until = 0, first.time
        self._different: dict[str, Row] = {}
        self._last: Row | None = None  # once there are too many to list

    def add(self, row: Row) -> None:
        self._count, self._until = self._count + 1, max(self._until, row.time)
        if same := self._different.get(row.text):
            same.count, same.until = same.count + 1, max(same.until, row.time)
        elif len(self._different) < MAX_EXAMPLES:
            self._different[row.text] = row
        else:
            self._last = row

    def rows(self) -> list[Row]:
        if not self._last:
            return list(self._different.values())
        first, examples = self._first, [*list(self._different)[:-1], self._last.text]
        return [Row(first.time, first.seq, first.type, first.level, self._subject, self._until, self._count, examples)]


class Timeline:
    def __init__(self) -> None:
        self.left_out: Counter[str] = Counter()  # events, by level
        self._waiting: list[tuple[datetime, int, str, Row]] = []
        self._groups: dict[Level, dict[tuple[str, str], _Group]] = {level: {} for level in LEVELS}
        self._stretch: tuple[datetime, datetime] | None = None
        self._rows: dict[Level, list[Row]] = {level: [] for level in LEVELS}
        self._characters: Counter[str] = Counter()

    def add(self, time: datetime, seq: int, event: dict[str, Any]) -> Row:
        row = Row(time, seq, shown(event["type"], 40), level_of(event), shown(views.details(event)), time)
        subject = " ".join(map(str, filter(None, map(event.get, _ALIKE_BY))))
        if event["type"] == "syscall.refused":
            subject = str(event.get("call"))
        heapq.heappush(self._waiting, (time, seq, shown(subject, 200), row))
        if len(self._waiting) > WINDOW:
            self._fold(*heapq.heappop(self._waiting)[2:])
        return row

    def finish(self) -> list[Row]:
        while self._waiting:
            self._fold(*heapq.heappop(self._waiting)[2:])
        self._end_stretch()
        return in_order([row for rows in self._rows.values() for row in rows])

    def _fold(self, subject: str, row: Row) -> None:
        began, last = self._stretch or (row.time, row.time)
        if row.type.startswith(_DIVIDERS) or row.time - last > PAUSE or row.time - began > LONGEST_STRETCH:
            self._end_stretch()
            began = row.time
        self._stretch = began, max(last, row.time)
        groups = self._groups[row.level]
        if (row.type, subject) not in groups and len(groups) >= MAX_GROUPS:
            subject = ""
        if (key := (row.type, subject)) not in groups:
            if len(groups) >= 10 * MAX_GROUPS:  # only endless types can do this
                self._end_stretch()
            groups[key] = _Group(row, subject or "various")
        groups[key].add(row)

    def _end_stretch(self) -> None:
        ending = [group for groups in self._groups.values() for group in groups.values()]
        for row in in_order([row for group in ending for row in group.rows()]):
            if len(self._rows[row.level]) < MAX_ROWS and self._characters[row.level] < MAX_CHARACTERS:
                self._rows[row.level].append(row)
                self._characters[row.level] += len(row.text) + sum(map(len, row.examples))
            else:
                self.left_out[row.level] += row.count
        for groups in self._groups.values():
            groups.clear()


def in_order(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.time, row.seq))


def shown(text: str, most: int = MAX_TEXT) -> str:
    """One line of visible characters, which says what was cut from it."""
    if len(text) <= most and text.isprintable():
        return text
    kept = text[:most]
    while len(escaped := printable(kept)) > most:
        kept = kept[: len(kept) // 2]
    return escaped if len(kept) == len(text) else f"{escaped}... ({len(text) - len(kept):,} more characters)"


def level_of(event: dict[str, Any]) -> Level:
    if event["type"] == "alert":
        return "alert"
    if event["type"] in _MILESTONES:
        return "milestone"
    is_prying = event["type"] == "file.touched" and event.get("kind") != "written"
    return "warning" if is_prying or views.verdict_of(event) == "denied" else "info"
