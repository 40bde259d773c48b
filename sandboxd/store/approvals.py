"""The queue of proposals that wait for a person. What was filed never changes, so an id names the very text shown."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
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
    tuple_,
    update,
)

from sandboxd.errors import NotFound, Refusal
from sandboxd.records.approvals import MAX_ITEMS, Approval, ApprovalDetail, Decision, Proposal
from sandboxd.records.store import new_run_id
from sandboxd.store.database import Database, storable
from sandboxd.store.rollups import DAY, clipped, moment
from sandboxd.store.schema import Key, metadata

KEPT_SECONDS = 30 * DAY
MAX_KEPT = 10_000  # for each caller, as is the next
MAX_CHARACTERS = 256 << 20
SILENCE_SECONDS = 60  # a job that has not asked for so long is gone, and nobody should decide for it
_TURN = "approvals"
_NAMES = "digest", "type", "title", "repository", "workflow"

# An item that is still "waiting" when it `lapses` has expired. Its job puts that off, at most until it `expires`.
approvals = Table(
    "approvals",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("id", Key, primary_key=True),
    *(Column(name, String, nullable=False) for name in ("batch", "state", *_NAMES, "reason")),
    *(Column(name, BigInteger, nullable=False) for name in ("item", "size")),
    *(Column(name, Double, nullable=False) for name in ("filed", "expires", "lapses")),
    Column("decided", Double),
    Index("approvals_by_batch", "owner", "batch", "item", unique=True),
    Index("approvals_by_state", "owner", "state", "id"),
)

approval_texts = Table(
    "approval_texts",
    metadata,
    Column("owner", BigInteger, primary_key=True),
    Column("id", Key, primary_key=True),
    Column("preview", String, nullable=False),
    Column("diff", String, nullable=False),
)


class Queue:
    """One caller's. Every method blocks."""

    def __init__(self, database: Database, owner: int) -> None:
        self._database, self._owner = database, owner
        self._own = select(approvals).filter_by(owner=owner)

    def file(self, proposal: Proposal) -> Approval:
        with self._database.transaction(_TURN) as store:
            now, size = self._database.now(), len(proposal.preview) + len(proposal.diff)
            place = {"batch": proposal.batch, "item": proposal.item}
            if store.execute(self._own.filter_by(**place)).first():
                raise Refusal(f"item {proposal.item} of this batch is already filed")
            self._make_room(store, size)
            key = {"owner": self._owner, "id": new_run_id()}
            names = {name: clipped(getattr(proposal, name)) for name in _NAMES}
            times = {"filed": now, "expires": now + proposal.seconds, "lapses": now + SILENCE_SECONDS}
            store.execute(
                insert(approvals), key | place | names | times | {"state": "waiting", "reason": "", "size": size}
            )
            texts = {"preview": storable(proposal.preview), "diff": storable(proposal.diff)}
            store.execute(insert(approval_texts), key | texts)
            self._renew(store, proposal.batch, now + SILENCE_SECONDS)
            return self._one(store, str(key["id"]))

    def attend(self, batch: str, is_leaving: bool) -> list[Approval]:
        """The job says that it still waits, or that it no longer does."""
        with self._database.transaction(_TURN) as store:
            self._renew(store, batch, 0 if is_leaving else self._database.now() + SILENCE_SECONDS)
            return [*map(self._shown, store.execute(self._own.filter_by(batch=batch).order_by(approvals.c.item)))]

    def decide(self, approval_id: str, decision: Decision) -> tuple[Approval, bool]:
        """And whether this was the decision: only the first counts."""
        verdict = {"state": "approved" if decision.approve else "rejected", "reason": storable(decision.reason).strip()}
        with self._database.transaction(_TURN) as store:
            this = update(approvals).filter_by(owner=self._owner, id=approval_id).where(self._is_waiting())
            is_first = bool(store.execute(this.values(**verdict, decided=self._database.now())).rowcount)
            return self._one(store, approval_id), is_first

    def listing(self, waiting: bool, before: str, limit: int) -> list[Approval]:
        with self._database.reading() as store:
            rows = self._own.where(self._is_waiting() if waiting else ~self._is_waiting())
            rows = rows.where(approvals.c.id < storable(before)) if before else rows
            return [*map(self._shown, store.execute(rows.order_by(approvals.c.id.desc()).limit(limit)))]

    def detail(self, approval_id: str) -> ApprovalDetail:
        with self._database.reading() as store:
            approval = self._one(store, approval_id)
            texts = store.execute(select(approval_texts).filter_by(owner=self._owner, id=approval_id)).one()
            return ApprovalDetail(approval, texts.preview, texts.diff)

    def count(self, store: Connection) -> int:
        return store.scalar(select(func.count()).where(approvals.c.owner == self._owner, self._is_waiting())) or 0

    def _is_waiting(self) -> ColumnElement[bool]:
        now = self._database.now()
        return and_(approvals.c.state == "waiting", approvals.c.lapses > now, approvals.c.expires > now)

    def _renew(self, store: Connection, batch: str, lapses: float) -> None:
        """Also after a silence, which may have been the store's. 0 is for a job that has left, and is final."""
        items = update(approvals).filter_by(owner=self._owner, batch=batch)
        store.execute(items.where(approvals.c.lapses > 0).values(lapses=lapses))

    def _one(self, store: Connection, approval_id: str) -> Approval:
        if row := store.execute(self._own.filter_by(id=approval_id)).first():
            return self._shown(row)
        raise NotFound(f"you have no proposal {approval_id[:40]!r}; they are kept for {KEPT_SECONDS // DAY} days")

    def _shown(self, row: Any) -> Approval:
        has_expired = row.state == "waiting" and min(row.lapses, row.expires) <= self._database.now()
        return Approval(
            **{name: getattr(row, name) for name in ("id", "item", *_NAMES, "reason")},
            state="expired" if has_expired else row.state,
            filed=moment(row.filed),
            expires=moment(row.expires),
            decided=row.decided and moment(row.decided),
        )

    def _make_room(self, store: Connection, size: int) -> None:
        """The oldest go, but none whose job may still read its decision."""
        now, columns = self._database.now(), approvals.c
        rows = store.execute(
            select(*columns["id", "size", "filed", "state", "lapses", "expires"])
            .filter_by(owner=self._owner)
            .order_by(columns.id)
        ).all()
        number, size = len(rows) + 1, size + sum(row.size for row in rows)
        old = []
        for row in rows:
            is_over = row.expires < now - SILENCE_SECONDS or row.lapses == 0
            if is_over and (row.filed < now - KEPT_SECONDS or number > MAX_KEPT or size > MAX_CHARACTERS):
                old.append(row.id)
                number, size = number - 1, size - row.size
        if self.count(store) >= MAX_ITEMS or number > MAX_KEPT or size > MAX_CHARACTERS:
            raise Refusal(
                f"too many proposals wait already: {MAX_ITEMS:,}, or {MAX_CHARACTERS >> 20} MiB, for a caller"
            )
        for table in (approvals, approval_texts):
            store.execute(delete(table).filter_by(owner=self._owner).where(table.c.id.in_(old)))


def forget_old(database: Database) -> None:
    with database.transaction(_TURN) as store:
        is_old = approvals.c.filed < database.now() - KEPT_SECONDS
        old = select(*approvals.c["owner", "id"]).where(is_old)
        store.execute(delete(approval_texts).where(tuple_(*approval_texts.c["owner", "id"]).in_(old)))
        store.execute(delete(approvals).where(is_old))
