"""Daily budgets: what was spent in the last 24 hours, and what calls in flight hold. Every method blocks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, func, insert, select, update

from sandboxd.store import rollups
from sandboxd.store.database import Database
from sandboxd.store.schema import budgets, holds, spend

WINDOW_MINUTES = 24 * 60
KEPT_MINUTES = 90 * WINDOW_MINUTES
LEASE_SECONDS = 30  # a hold that is not renewed in this time belongs to a dead daemon
MAX_CHARGE = 10**16  # so that no sum overflows
MAX_LIMITS = 1000  # of a caller's keys, for charts; no budget depends on them
TIDY_SECONDS = 3600

Account = tuple[int, str]  # a caller and a budget key
_OPEN = holds.c.state.in_(["waiting", "held"])


class Ledger:
    def __init__(
        self, database: Database, clock: Callable[[], float] | None = None, expiry: float = LEASE_SECONDS
    ) -> None:
        self.database, self._clock, self._expiry = database, clock or database.now, expiry
        self._tidied = 0.0

    def open_run(self, account: Account, limit: int | None) -> None:
        with self._transaction() as store:
            now, this = self._clock(), {"owner": account[0], "budget_key": account[1]}
            known = store.execute(select(budgets).filter_by(**this)).one_or_none()
            if not known or known.daily_limit != limit or known.used < now - TIDY_SECONDS:
                store.execute(delete(budgets).filter_by(**this))
                store.execute(insert(budgets), this | {"daily_limit": limit, "used": now})
            if not known:
                latest = select(budgets.c.budget_key).filter_by(owner=account[0]).order_by(budgets.c.used.desc())
                surplus = budgets.c.budget_key.not_in(latest.limit(MAX_LIMITS))
                store.execute(delete(budgets).filter_by(owner=account[0]).where(surplus))
            if self._tidied < now - TIDY_SECONDS:
                self._tidied = now
                store.execute(delete(spend).where(spend.c.minute < self._minute() - KEPT_MINUTES))
                store.execute(delete(budgets).where(budgets.c.used < now - 60 * KEPT_MINUTES))
                store.execute(delete(holds).where(~_OPEN, holds.c.expires < now - 60 * WINDOW_MINUTES))

    def try_hold(
        self, account: Account, cap: int, run: str, call: int, wanted: int, if_lost: int, owners_cap: int | None = None
    ) -> int | None:
        """All of `wanted` if it fits; None if it must wait, in line, for others; or else whatever is left.

        `owners_cap` is on all of the owner's keys together.
        """
        with self._transaction() as store:
            now, this = self._clock(), {"run": run, "call": call}
            self._give_up_on(store, holds.c.expires < now)
            owners = store.execute(select(holds).filter_by(owner=account[0]).order_by(holds.c.since, holds.c.run)).all()
            own = next((row for row in owners if (row.run, row.call) == (run, call)), None)
            if own and own.state == "held":  # the answer was lost
                return int(own.amount)
            self._refund_if_lapsed(store, own)
            scopes = [(cap - self._spent(store, *account), [row for row in owners if row.budget_key == account[1]])]
            if owners_cap is not None:
                scopes.append((owners_cap - self._spent(store, account[0]), list(owners)))
            line = [(row.run, row.call) for row in scopes[-1][1] if row.state == "waiting"]
            left = min(room for room, _ in scopes)
            held = [(room, [row.amount for row in rows if row.state == "held"]) for room, rows in scopes]
            is_crowded = any(amounts and sum(amounts) + wanted > room for room, amounts in held)
            must_wait = left > 0 and (line[:1] not in ([], [(run, call)]) or is_crowded)
            if must_wait and (run, call) in line:
                return None
            amount = 0 if must_wait else max(0, min(wanted, left))
            store.execute(delete(holds).filter_by(**this))
            if must_wait or amount:
                row = {"owner": account[0], "budget_key": account[1], "amount": amount, "if_lost": min(amount, if_lost)}
                times = {"since": now, "expires": now + self._expiry}
                store.execute(insert(holds), {**this, **row, **times, "state": "waiting" if must_wait else "held"})
            return None if must_wait else amount

    def try_charge(
        self, account: Account, cap: int | None, owners_cap: int | None, amount: int, payment: str | None = None
    ) -> bool:
        """Only if all of it fits, beside what calls hold. With a name, it may be repeated."""
        with self._transaction() as store:
            if payment and store.execute(select(holds).filter_by(run=payment)).first():
                return True
            for most, key in ((cap, account[1]), (owners_cap, None)):
                rows = store.execute(select(holds).filter_by(owner=account[0], state="held"))
                held = sum(row.amount for row in rows if key in (None, row.budget_key))
                if most is not None and self._spent(store, account[0], key) + held + amount > most:
                    return False
            if payment:
                self._note_settled(store, account, payment, 0)
            self._charge(store, account, amount, self._minute())
            return True

    def settle(self, account: Account, run: str, call: int, charged: int) -> None:
        """It may be repeated, until the run's next call is settled."""
        with self._transaction() as store:
            row = store.execute(select(holds).filter_by(run=run, call=call)).one_or_none()
            if row and row.state == "settled":
                return
            store.execute(delete(holds).filter_by(run=run).where((holds.c.call == call) | (holds.c.state == "settled")))
            self._note_settled(store, account, run, call)
            self._refund_if_lapsed(store, row)
            self._charge(store, account, charged, self._minute())

    def renew(self, run: str) -> None:
        with self._transaction() as store:
            store.execute(update(holds).filter_by(run=run).values(expires=self._clock() + self._expiry))

    def close_run(self, account: Account, run: str) -> int:
        """Returns what the account has spent."""
        with self._transaction() as store:
            self._give_up_on(store, holds.c.run == run)
            store.execute(delete(holds).filter_by(run=run))
            return self._spent(store, *account)

    def _transaction(self) -> AbstractContextManager[Connection]:
        return self.database.transaction("budgets")

    def _give_up_on(self, store: Connection, which: ColumnElement[bool]) -> None:
        """It may be that nobody will say what these calls cost."""
        for row in store.execute(select(holds).where(which, _OPEN)).all():
            now = self._clock()
            store.execute(update(holds).filter_by(run=row.run, call=row.call).values(state="lapsed", since=now))
            self._charge(store, (row.owner, row.budget_key), row.if_lost, int(now // 60))

    def _refund_if_lapsed(self, store: Connection, hold: Row[Any] | None) -> None:
        """In the minute that it was charged."""
        if hold and hold.state == "lapsed":
            self._charge(store, (hold.owner, hold.budget_key), -hold.if_lost, int(hold.since // 60))

    def _note_settled(self, store: Connection, account: Account, run: str, call: int) -> None:
        whose = {"run": run, "call": call, "owner": account[0], "budget_key": account[1], "state": "settled"}
        store.execute(insert(holds), whose | {"amount": 0, "if_lost": 0, "since": 0, "expires": self._clock()})

    def _charge(self, store: Connection, account: Account, amount: int, minute: int) -> None:
        if amount := max(-MAX_CHARGE, min(amount, MAX_CHARGE)):
            row = {"owner": account[0], "budget_key": account[1], "minute": minute}
            if not store.execute(update(spend).filter_by(**row).values(amount=spend.c.amount + amount)).rowcount:
                store.execute(insert(spend), row | {"amount": amount})
            rollups.count_spend(store, *account, minute, amount)

    def _spent(self, store: Connection, owner: int, key: str | None = None) -> int:
        recent = [spend.c.owner == owner, spend.c.minute >= self._minute() - WINDOW_MINUTES]
        recent += [] if key is None else [spend.c.budget_key == key]
        return max(0, int(store.scalar(select(func.sum(spend.c.amount)).where(*recent)) or 0))

    def _minute(self) -> int:
        return int(self._clock() // 60)
