"""What the API says about past and live runs, on this machine or across a fleet. Days and hours are UTC's."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from sandboxd.records.result import Result

# A run is `lost` while its daemon is silent. One that was not `skipped` for its lease `failed` unless it exited with 0.
RunState = Literal["running", "lost", "succeeded", "failed", "skipped"]
Show = Literal["all", "running", "failed", "alerts", "denied", "waiting"]


class RunRow(Struct, kw_only=True):
    id: str
    machine: str  # its host name
    is_local: bool  # if so, all of /v1/runs/ID serves it too
    state: RunState
    started: datetime
    ended: datetime | None
    reason: str | None
    exit_status: int | None
    command: str  # as for a shell, and cut short
    repository: str
    workflow: str
    credits: float
    alerts: int
    denied: int  # refusals by the firewall
    has_changes_waiting: bool
    is_stopping: bool


class RunPage(Struct):
    runs: list[RunRow]  # newest first
    older: str | None  # `before` for the next page
    unindexed: int  # records of this machine that are still being read


class RunDetail(Struct):
    run: RunRow
    result: Result


class EventPage(Struct):
    """A cursor is an offset in events.jsonl."""

    lines: list[str]  # of events.jsonl, oldest first
    start: int  # `before` for the page before, unless it is 0
    end: int  # `after` for the next page
    size: int  # there is a next page if this is over `end`
    is_whole: bool  # False if the store has no copy of later events, which only the run's own machine then has


class Period(Struct):
    """Of the runs that started in it and have ended."""

    start: datetime
    runs: int = 0
    failed: int = 0
    alerts: int = 0
    denied: int = 0
    credits: float = 0


class Summary(Struct):
    running: int
    changes_waiting: int
    approvals_waiting: int
    total: Period
    periods: list[Period]  # oldest first, with no gap: hours if one day was asked for, or else days
    is_fleet: bool
    unindexed: int


class Denial(Struct):
    what: str  # a host, with its port if it was dialled
    reason: str
    fix: str | None  # a flag, or for a tool a change to the policy
    count: int
    runs: int
    last_run: str
    last_seen: datetime  # when that run started


class Budget(Struct):
    key: str
    limit: float | None  # credits for any 24 hours, as the last run under this key gave it
    spent: float  # in the last 24 hours
    series: list[float]  # one for each of `Spending.starts`


class Spending(Struct):
    starts: list[datetime]  # of hours if one day was asked for, or else of days
    budgets: list[Budget]  # the dearest first
    total: Budget  # over all keys, against the operator's limit for you
