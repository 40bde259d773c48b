"""Totals by the hour and by the day, so that no summary reads the runs themselves. Everything here blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Double,
    Index,
    String,
    Table,
    and_,
    delete,
    func,
    insert,
    select,
    update,
)

from sandboxd.records.history import Denial, Period
from sandboxd.records.result import Result
from sandboxd.store.database import storable
from sandboxd.store.schema import Key, metadata, spend

HOUR, DAY = 3600, 86400
KEPT_SECONDS = {HOUR: 2 * DAY, DAY: 91 * DAY}
MAX_HOSTS_A_DAY, OTHER_HOSTS = 1000, "other hosts"  # for each caller
MAX_KEYS_A_PERIOD, OTHER_KEYS = 200, "other keys"
_MAX_TEXT = 300

run_totals = Table(
    "run_totals",
    metadata,
    *(Column(name, BigInteger, primary_key=True, autoincrement=False) for name in ("owner", "span", "start")),
    *(Column(name, BigInteger, nullable=False) for name in ("runs", "failed", "alerts", "denied")),
    Column("credits", Double, nullable=False),
)

# The ledger's `spend` again, for charts. No budget is enforced from it.
spend_totals = Table(
    "spend_totals",
    metadata,
    *(Column(name, BigInteger, primary_key=True) for name in ("owner", "span", "start")),
    Column("budget_key", String, primary_key=True),
    Column("amount", Double, nullable=False),
)

Index("spend_by_minute", spend.c.owner, spend.c.minute)

# By the day.
denials = Table(
    "denials",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("what", Key, primary_key=True),
    *(Column(name, String, nullable=False) for name in ("reason", "fix", "last_run")),
    *(Column(name, BigInteger, nullable=False) for name in ("times", "runs")),
    Column("last_seen", Double, nullable=False),
)


def clipped(text: str, most: int = _MAX_TEXT) -> str:
    return storable(text if len(text) <= most else text[: most - 1] + "…")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def starts(days: int, now: float) -> range:
    """Of the periods of a chart. The last one is not over."""
    span = HOUR if days == 1 else DAY
    last = int(now // span * span)
    return range(last - days * DAY + span, last + 1, span)


def has_failed(result: Result) -> bool:
    return (
        result.state == "ended" and result.reason != "skipped" and (result.reason, result.exit_status) != ("exited", 0)
    )


def denials_in(result: Result) -> Iterator[Denial]:
    """A host once, even if it was refused for several reasons."""
    of_tools = [each for each in result.tools.refusals if each.what.split(" ")[1:2] == ["for"]]
    found: dict[str, Denial] = {}
    for each in (*result.network.refusals, *of_tools):
        fix = each.fix if each.fix and clipped(each.fix, 1000) == each.fix else None  # half a rule would be another
        denial = Denial(clipped(each.what), clipped(each.reason), fix, 0, 1, result.id, result.started or moment(0))
        found.setdefault(denial.what, denial).count += each.count
    yield from found.values()


def merge(into: dict[str, Denial], denial: Denial) -> None:
    """The later run gives the reason and the fix."""
    if other := into.get(denial.what):
        denial, other = (denial, other) if denial.last_run > other.last_run else (other, denial)
        denial.count, denial.runs = denial.count + other.count, denial.runs + other.runs
    into[denial.what] = denial


def count_spend(store: Connection, owner: int, key: str, minute: int, amount: int) -> None:
    for span, kept in KEPT_SECONDS.items():
        period = {"owner": owner, "span": span, "start": minute * 60 // span * span}
        known = store.scalars(select(spend_totals.c.budget_key).filter_by(**period)).all()
        name = key if key in known or len(known) < MAX_KEYS_A_PERIOD else OTHER_KEYS
        _add(store, spend_totals, period | {"budget_key": name}, {"amount": float(amount)})
        if not known:
            old = spend_totals.c.start < minute * 60 - kept
            store.execute(delete(spend_totals).filter_by(owner=owner, span=span).where(old))


def count_runs(store: Connection, ended: list[tuple[int, Result]], now: float) -> None:
    """`ended` are owners and results. Each must be given once."""
    totals: dict[tuple[int, int, int], Counter[str]] = defaultdict(Counter)
    hosts: dict[tuple[int, int], dict[str, Denial]] = defaultdict(dict)
    for owner, result in ended:
        started = int(result.started.timestamp()) if result.started else 0
        counts: dict[str, Any] = {"runs": 1, "failed": int(has_failed(result)), "alerts": len(result.alerts)}
        counts |= {"denied": result.network.refused, "credits": result.llm.credits}
        for span, kept in KEPT_SECONDS.items():
            if started > now - kept:
                totals[owner, span, started // span * span].update(counts)
        for denial in denials_in(result) if started > now - KEPT_SECONDS[DAY] else ():
            merge(hosts[owner, started // DAY * DAY], denial)
    for (owner, span, start), sums in totals.items():
        _add(store, run_totals, {"owner": owner, "span": span, "start": start}, sums)
    for (owner, start), new in hosts.items():
        _count_denials(store, {"owner": owner, "start": start}, new)


def _count_denials(store: Connection, day: dict[str, int], new: dict[str, Denial]) -> None:
    known = {row.what: _denial(row) for row in store.execute(select(denials).filter_by(**day))}
    changed = set()
    for denial in new.values():
        if denial.what not in known and len(known) >= MAX_HOSTS_A_DAY:
            denial.what, denial.reason, denial.fix = OTHER_HOSTS, "too many to list; each run's record has them", None
        merge(known, denial)
        changed.add(denial.what)
    store.execute(delete(denials).filter_by(**day).where(denials.c.what.in_(changed)))
    rows = [
        {"what": each.what, "reason": each.reason, "fix": each.fix or "", "times": each.count, "runs": each.runs}
        | {"last_run": each.last_run, "last_seen": each.last_seen.timestamp(), **day}
        for each in map(known.__getitem__, changed)
    ]
    store.execute(insert(denials), rows)


def _denial(row: Any) -> Denial:
    return Denial(
        row.what, row.reason, row.fix or None, int(row.times), int(row.runs), row.last_run, moment(row.last_seen)
    )


def _add(store: Connection, table: Table, key: dict[str, Any], amounts: Mapping[str, float]) -> None:
    sums = {name: table.c[name] + amount for name, amount in amounts.items()}
    if not store.execute(update(table).filter_by(**key).values(sums)).rowcount:
        store.execute(insert(table), {**key, **amounts})


def periods(store: Connection, owner: int, wanted: range) -> list[Period]:
    rows = select(run_totals).filter_by(owner=owner, span=wanted.step).where(run_totals.c.start >= wanted.start)
    found = {row.start: (*row[3:7], round(row.credits, 9)) for row in store.execute(rows)}
    return [Period(moment(start), *found.get(start, ())) for start in wanted]


def spend_series(store: Connection, owner: int, wanted: range) -> dict[str, list[float]]:
    """By budget key, in the ledger's unit."""
    columns = spend_totals.c
    rows = select(columns.budget_key, columns.start, columns.amount).filter_by(owner=owner, span=wanted.step)
    series: dict[str, list[float]] = defaultdict(lambda: [0] * len(wanted))
    for key, start, amount in store.execute(rows.where(columns.start.between(wanted[0], wanted[-1]))):
        series[key][wanted.index(start)] = max(0, amount)
    return dict(series)


def most_denied(store: Connection, owner: int, since: int, limit: int) -> list[Denial]:
    """By the number of runs, so that one run's flood does not hide what many need."""
    columns = denials.c
    runs, times = func.sum(columns.runs).label("runs"), func.sum(columns.times).label("times")
    days = select(columns.what, runs, times, func.max(columns.start).label("start")).filter_by(owner=owner)
    days = days.where(columns.start >= since // DAY * DAY).group_by(columns.what)
    top = days.order_by(runs.desc(), times.desc(), columns.what).limit(limit).subquery()
    latest = and_(columns.owner == owner, columns.start == top.c.start, columns.what == top.c.what)
    rows = select(top, columns.reason, columns.fix, columns.last_run, columns.last_seen).join_from(top, denials, latest)
    return [*map(_denial, store.execute(rows))]


def forget_old(store: Connection, now: float) -> None:
    for span, kept in KEPT_SECONDS.items():
        for table in (run_totals, spend_totals):
            store.execute(delete(table).filter_by(span=span).where(table.c.start < now - kept))
    store.execute(delete(denials).where(denials.c.start < now - KEPT_SECONDS[DAY]))
