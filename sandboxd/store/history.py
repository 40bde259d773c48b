"""The index of runs. In a fleet it also holds a copy of their results and events. Everything here blocks."""

import re
import shlex
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Double,
    Index,
    LargeBinary,
    String,
    Table,
    delete,
    func,
    insert,
    or_,
    select,
    update,
)

from sandboxd.errors import Refusal
from sandboxd.records.history import RunRow, RunState, Show
from sandboxd.records.record import to_json
from sandboxd.records.result import Result
from sandboxd.store import rollups
from sandboxd.store.database import Database
from sandboxd.store.rollups import DAY, clipped, moment
from sandboxd.store.schema import Key, metadata

KEPT_SECONDS = 400 * DAY
MAX_RUNS = 1_000_000  # for each caller
MAX_RESULT_BYTES = 1 << 20
COPIES_KEPT_SECONDS = 30 * DAY
MAX_COPY_BYTES = 64 << 20  # of one run's events
MAX_COPIES_BYTES = 8 << 30  # for each caller
CHUNK_BYTES = 128 << 10
SILENCE_SECONDS = 60  # after which a live run is shown as lost
_TURN = "history"
_FORGOTTEN_AT_ONCE = 500
_IN_AN_ID = re.compile("[0-9a-fA-F-]+").fullmatch

_FLAGS = {
    "running": "is_running",
    "failed": "has_failed",
    "alerts": "has_alerts",
    "denied": "has_denials",
    "waiting": "has_changes_waiting",
}

# `size` is that of events.jsonl, of which the first `copied` bytes are in run_events. `seen` is a heartbeat.
runs = Table(
    "runs",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("id", Key, primary_key=True),
    *(Column(name, String, nullable=False) for name in ("machine", "command", "repository", "workflow")),
    *(Column(name, Double, nullable=False) for name in ("started", "seen", "credits")),
    *(Column(name, BigInteger, nullable=False) for name in ("events", "alerts", "denied", "size", "copied")),
    *(Column(name, Boolean, nullable=False) for name in (*_FLAGS.values(), "is_stopping")),
    Column("ended", Double),
    Column("reason", String),
    Column("exit_status", BigInteger),
    *(Index(f"runs_by_{name}", "owner", name, "id") for name in (*_FLAGS.values(), "repository", "workflow")),
    Index("runs_by_started", "started"),
)

# Only where result.json cannot be read: for a live run, and in a fleet.
run_results = Table(
    "run_results",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("id", Key, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# The bytes of events.jsonl that end at the offset `stop`.
run_events = Table(
    "run_events",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("id", Key, primary_key=True),
    Column("stop", BigInteger, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# A state directory's older records are indexed newest first. Those with ids `below` this are still to do.
backfills = Table(
    "backfills",
    metadata,
    Column("token", String, primary_key=True),
    Column("below", String, nullable=False),
    Column("seen", Double, nullable=False),
)

RunKey = tuple[int, str]  # an owner and an id


class Entry(NamedTuple):
    owner: int
    result: Result
    size: int
    offset: int  # of `content` in events.jsonl
    content: bytes


def rows_of(store: Connection, keys: Collection[RunKey]) -> dict[RunKey, Any]:
    return {
        (row.owner, row.id): row for which in _by_owner(runs, keys) for row in store.execute(select(runs).where(*which))
    }


def _by_owner(table: Table, keys: Collection[RunKey]) -> list[tuple[ColumnElement[bool], ...]]:
    """SQLite would scan the table for a list of pairs."""
    ids: dict[int, list[str]] = {}
    for owner, run_id in keys:
        ids.setdefault(owner, []).append(run_id)
    return [(table.c.owner == owner, table.c.id.in_(some)) for owner, some in ids.items()]


def _delete(store: Connection, keys: Collection[RunKey], *tables: Table) -> None:
    for table in tables:
        for which in _by_owner(table, keys):
            store.execute(delete(table).where(*which))


def write(database: Database, machine: str, entries: list[Entry], gone: list[RunKey]) -> None:
    """It may be repeated, or overtaken by another daemon: a run is counted once, and never goes back in time."""
    with database.transaction(_TURN) as store:
        now, known = database.now(), rows_of(store, [(each.owner, each.result.id) for each in entries])
        rows, results, chunks, ended = [], [], [], []
        for owner, result, size, offset, content in entries:
            key, has_ended = {"owner": owner, "id": result.id}, result.state == "ended"
            old = known.get((owner, result.id))
            if old and (has_ended, result.events) < (not old.is_running, old.events):
                continue
            if has_ended and (not old or old.is_running):
                ended.append((owner, result))
            if database.is_shared or not has_ended:
                results.append(key | {"content": _bounded(result)})
            copied = old.copied if old else 0
            for at in range(0, len(content) if offset == copied else 0, CHUNK_BYTES):
                copied += len(chunk := content[at : at + CHUNK_BYTES])
                chunks.append(key | {"stop": copied, "content": chunk})
            progress = {"seen": now, "size": size, "copied": copied}
            progress["is_stopping"] = bool(old and old.is_stopping and not has_ended)
            rows.append(key | _columns(result) | progress | {"machine": old.machine if old else clipped(machine)})
        _delete(store, known.keys() & {(row["owner"], row["id"]) for row in rows}, runs, run_results)
        _delete(store, gone, runs, run_results, run_events)
        for table, new in ((runs, rows), (run_results, results), (run_events, chunks)):
            if new:
                store.execute(insert(table), new)
        rollups.count_runs(store, ended, now)


def _columns(result: Result) -> dict[str, Any]:
    return {
        "command": clipped(shlex.join(word[:300] for word in result.command[:150])),
        "repository": clipped(result.repository),
        "workflow": clipped(result.workflow),
        "started": result.started and result.started.timestamp(),
        "ended": result.ended and result.ended.timestamp(),
        "reason": result.reason,
        "exit_status": result.exit_status,
        "credits": result.llm.credits,
        "events": result.events,
        "alerts": len(result.alerts),
        "denied": result.network.refused,
        "is_running": result.state == "running",
        "has_failed": rollups.has_failed(result),
        "has_alerts": bool(result.alerts),
        "has_denials": bool(result.network.refused),
        "has_changes_waiting": any(tree.state not in ("applied", "discarded") for tree in result.changes),
    }


def _bounded(result: Result) -> bytes:
    if len(content := to_json(result)) <= MAX_RESULT_BYTES:
        return content
    facts = "id", "state", "caller", "started", "ended", "reason", "exit_status", "audit", "events", "last_hash"
    brief = Result(**{name: getattr(result, name) for name in facts}, command=[_columns(result)["command"]])
    brief.alerts = [replace(alert, message=clipped(alert.message)) for alert in result.alerts]
    brief.notes = [f"its result is over {MAX_RESULT_BYTES >> 20} MiB; only its own machine has all of it"]
    return to_json(brief)


def shown(row: Any, now: float, is_local: bool) -> RunRow:
    state: RunState = "failed" if row.has_failed else "skipped" if row.reason == "skipped" else "succeeded"
    if row.is_running:
        state = "lost" if row.seen < now - SILENCE_SECONDS else "running"
    same = "id", "machine", "reason", "exit_status", "command", "repository", "workflow", "credits", "alerts", "denied"
    return RunRow(
        **{name: getattr(row, name) for name in (*same, "has_changes_waiting", "is_stopping")},
        is_local=is_local,
        state=state,
        started=moment(row.started),
        ended=row.ended and moment(row.ended),
    )


def _showing(owner: int, show: Show, now: float) -> list[ColumnElement[bool]]:
    which = [runs.c.owner == owner, *([runs.c[_FLAGS[show]] == True] if show != "all" else [])]  # noqa: E712
    return which + [runs.c.seen >= now - SILENCE_SECONDS] * (show == "running")


def listing(
    store: Connection, owner: int, now: float, show: Show, names: dict[str, str], text: str, before: str, limit: int
) -> list[Any]:
    """`names` are exact. `text` has no index, and reads rows until it has a page."""
    which = _showing(owner, show, now) + [runs.c[name] == clipped(value) for name, value in names.items() if value]
    if before:
        which.append(runs.c.id < clipped(before))
    if text:
        columns = [*runs.c["command", "repository", "workflow", "machine"], *[runs.c.id] * bool(_IN_AN_ID(text))]
        # SQLite's LIKE ignores case already, and lowering each text first would more than double the time.
        tests = (column.contains if store.dialect.name == "sqlite" else column.icontains for column in columns)
        which.append(or_(*(holds(clipped(text), autoescape=True) for holds in tests)))
    return [*store.execute(select(runs).where(*which).order_by(runs.c.id.desc()).limit(limit))]


def count(store: Connection, owner: int, now: float, show: Show) -> int:
    return store.scalar(select(func.count()).where(*_showing(owner, show, now))) or 0


def result_of(store: Connection, owner: int, run_id: str) -> Result | None:
    content = store.scalar(select(run_results.c.content).filter_by(owner=owner, id=run_id))
    try:
        return msgspec.json.decode(content, type=Result) if content else None
    except ValueError:
        raise Refusal(f"run {run_id} was recorded by a newer sandboxd; upgrade this one") from None


def copied_events(store: Connection, owner: int, run_id: str, start: int, end: int) -> bytes:
    chunks = select(*run_events.c["stop", "content"]).filter_by(owner=owner, id=run_id).order_by(run_events.c.stop)
    rows = store.execute(chunks.where(run_events.c.stop.between(start + 1, end + CHUNK_BYTES))).all()
    first = rows[0].stop - len(rows[0].content) if rows else 0
    return b"".join(row.content for row in rows)[start - first : end - first]


def ask_to_stop(database: Database, owner: int, run_id: str) -> None:
    with database.transaction(_TURN) as store:
        store.execute(update(runs).filter_by(owner=owner, id=run_id, is_running=True).values(is_stopping=True))


def backfill_progress(database: Database, token: str) -> str | None:
    with database.reading() as store:
        below: str | None = store.scalar(select(backfills.c.below).filter_by(token=token))
    return below


def note_backfill(database: Database, token: str, below: str) -> None:
    with database.transaction(_TURN) as store:
        store.execute(delete(backfills).filter_by(token=token))
        store.execute(insert(backfills), {"token": token, "below": below, "seen": database.now()})


def forget_old(database: Database) -> bool:
    """A little at a time, since budgets may wait for the same lock. True if there is more to forget."""
    columns, keys = runs.c, select(*runs.c["owner", "id"]).limit(_FORGOTTEN_AT_ONCE)
    with database.reading() as store:
        now = database.now()
        old: list[RunKey] = [*store.execute(keys.where(columns.started < now - KEPT_SECONDS))]
        for owner in store.scalars(select(columns.owner).group_by(columns.owner).having(func.count() > MAX_RUNS)).all():
            old += store.execute(keys.filter_by(owner=owner).order_by(columns.id.desc()).offset(MAX_RUNS))
        copies: list[RunKey] = []
        if database.is_shared:
            newer = func.sum(columns.copied).over(partition_by=columns.owner, order_by=columns.id.desc()).label("newer")
            held = select(*columns["owner", "id", "started"], newer).where(columns.copied > 0).subquery()
            excess = or_(held.c.newer > MAX_COPIES_BYTES, held.c.started < now - COPIES_KEPT_SECONDS)
            copies += store.execute(select(*held.c["owner", "id"]).where(excess).limit(_FORGOTTEN_AT_ONCE))
    with database.transaction(_TURN) as store:
        _delete(store, old, runs, run_results, run_events)
        _delete(store, copies, run_events)
        for which in _by_owner(runs, copies):
            store.execute(update(runs).where(*which).values(copied=0))
        store.execute(delete(backfills).where(backfills.c.seen < now - KEPT_SECONDS))
        rollups.forget_old(store, now)
    return max(len(old), len(copies)) >= _FORGOTTEN_AT_ONCE
