"""Each output and what became of it, with a tally for each variant and day. Every method blocks."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Connection,
    Float,
    Index,
    Select,
    String,
    Table,
    case,
    delete,
    func,
    insert,
    select,
    update,
)

from sandboxd.errors import NotFound, Refusal
from sandboxd.store.database import Database
from sandboxd.store.feedback_types import (
    DAY,
    KEPT_DAYS,
    RUN,
    Delivery,
    Finding,
    Output,
    OutputQuery,
    Tally,
    TallyQuery,
    Variant,
)
from sandboxd.store.lessons import TURN, Lessons, chosen_by
from sandboxd.store.schema import metadata

MAX_OUTPUTS = 500_000  # of one caller. The oldest make room
MAX_TALLIES = 50_000  # in one reply
_VARIANT = Variant.__struct_fields__
_VERDICTS = ("accepted", "rejected", "pending", "ignored", "blocked")

outputs = Table(
    "outputs",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("key", String, primary_key=True),
    *(Column(name, String, nullable=False) for name in (*_VARIANT, "tally", "type", "verdict", "url", "node")),
    *(Column(name, Float, nullable=False) for name in ("time", "credits", "seen")),
    *(Column(name, JSON, nullable=False) for name in ("names", "signals")),
    Column("is_followed", Boolean, nullable=False),
    Column("decided", Float),
    Index("outputs_by_tally", "owner", "tally"),
    Index("outputs_by_time", "owner", "time"),
    Index("outputs_followed", "owner", "is_followed", "seen"),
)

# Worked out anew from `outputs` whenever one of its rows changes, so that a report need not read those.
tallies = Table(
    "tallies",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("tally", String, primary_key=True),
    *(Column(name, String, nullable=False) for name in _VARIANT),
    *(Column(name, BigInteger, nullable=False) for name in ("day", "runs", *_VERDICTS)),
    *(Column(name, Float, nullable=False) for name in ("first", "credits", "seconds")),
    Index("tallies_by_day", "day"),
)


class Outcomes:
    """One caller's."""

    def __init__(self, database: Database, owner: int) -> None:
        self._database, self._owner, self.lessons = database, owner, Lessons(database, owner)

    def deliver(self, delivery: Delivery) -> None:
        """It may come twice. A later attempt replaces only what an earlier one did not write."""
        with self._database.transaction(TURN) as store:
            now, given = self._database.now(), {each.key: each for each in delivery.outputs}
            these = outputs.c.owner == self._owner, outputs.c.key.in_(given)
            changed = set(store.scalars(delete(outputs).where(*these, outputs.c.url == "").returning(outputs.c.tally)))
            written = set(store.scalars(select(outputs.c.key).where(*these)))
            if rows := [self._row(each, now) for key, each in given.items() if key not in written]:
                store.execute(insert(outputs), rows)
            self._recount(store, changed | {row["tally"] for row in rows} | self._make_room(store))
            for old in store.execute(select(tallies).where(tallies.c.day < now // DAY - KEPT_DAYS).limit(1000)).all():
                for table in (outputs, tallies):
                    store.execute(delete(table).filter_by(owner=old.owner, tally=old.tally))
            self.lessons.learn(store, delivery.lessons)

    def note(self, finding: Finding) -> None:
        with self._database.transaction(TURN) as store:
            seen = {"verdict": finding.verdict, "signals": finding.signals, "decided": finding.decided}
            seen |= {"seen": self._database.now(), "is_followed": not finding.is_final}
            change = update(outputs).filter_by(owner=self._owner, key=finding.key).values(seen)
            if not (row := store.execute(change.returning(outputs)).first()):
                raise NotFound(f"you have no output {finding.key}")
            self._recount(store, [row.tally])
            if finding.replies is not None:
                if any((each.repository, each.workflow) != (row.repository, row.workflow) for each in finding.replies):
                    raise Refusal("a reply is a lesson only for the repository and workflow that made the output")
                self.lessons.learn(store, finding.replies, output=finding.key)

    def listing(self, page: OutputQuery) -> list[Output]:
        query = chosen_by(outputs, self._owner, page).limit(page.limit)
        with self._database.reading() as store:
            if page.followed:
                # Most verdicts come early, so the wait for the next look grows with an output's age.
                seen, made = outputs.c.seen, outputs.c.time
                due = case((seen > made, seen + (seen - made) / 8), else_=seen)
                query = query.filter_by(is_followed=True).order_by(due, made)
            else:
                recent = outputs.c.time >= self._first_day(page) * DAY
                query = query.where(recent, outputs.c.type != RUN).order_by(outputs.c.time.desc(), outputs.c.key)
            return [*_read(store, query, Output)]

    def tallies(self, period: TallyQuery) -> list[Tally]:
        with self._database.reading() as store:
            query = chosen_by(tallies, self._owner, period).where(tallies.c.day >= self._first_day(period))
            found = [*_read(store, query.order_by(tallies.c.first).limit(MAX_TALLIES + 1), Tally)]
        if len(found) > MAX_TALLIES:
            raise Refusal(f"that is over {MAX_TALLIES:,} daily tallies; ask for fewer days, or for one repository")
        return found

    def _first_day(self, period: TallyQuery) -> int:
        return int(self._database.now() // DAY) - period.days + 1

    def _row(self, output: Output, now: float) -> dict[str, Any]:
        time = min(output.time, now)  # or it would never lapse
        tally = hashlib.sha256(repr([time // DAY, *(getattr(output, name) for name in _VARIANT)]).encode())
        ours = {"owner": self._owner, "tally": tally.hexdigest()[:32], "seen": 0, "is_followed": bool(output.node)}
        return msgspec.structs.asdict(output) | ours | {"time": time}

    def _make_room(self, store: Connection) -> set[str]:
        """Returns the tallies that lost rows."""
        newest = select(outputs.c.time).filter_by(owner=self._owner).order_by(outputs.c.time.desc())
        if (edge := store.scalar(newest.offset(MAX_OUTPUTS).limit(1))) is None:
            return set()
        oldest = delete(outputs).filter_by(owner=self._owner).where(outputs.c.time <= edge)
        return set(store.scalars(oldest.returning(outputs.c.tally)))

    def _recount(self, store: Connection, changed: Iterable[str]) -> None:
        row = outputs.c
        is_timed = row.verdict.in_(_VERDICTS[:2]) & (row.decided > row.time)
        sums = select(
            *(row[name] for name in ("owner", "tally", *_VARIANT)),
            *(func.count().filter(row.verdict == verdict).label(verdict) for verdict in _VERDICTS),
            func.count().filter(row.type == RUN).label("runs"),
            func.min(row.time).label("first"),
            func.sum(row.credits).label("credits"),
            func.sum(case((is_timed, row.decided - row.time), else_=0.0)).label("seconds"),
        ).group_by(row.owner, row.tally, *(row[name] for name in _VARIANT))
        for tally in changed:
            store.execute(delete(tallies).filter_by(owner=self._owner, tally=tally))
            if found := store.execute(sums.where(row.owner == self._owner, row.tally == tally)).mappings().first():
                store.execute(insert(tallies), {**found, "day": int(found["first"] // DAY)})


def _read(store: Connection, query: Select[Any], kind: Any) -> Iterable[Any]:
    return (kind(**{name: row[name] for name in kind.__struct_fields__}) for row in store.execute(query).mappings())
