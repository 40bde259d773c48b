"""Daily budgets: what was spent in the last 24 hours, and what calls in flight hold. Every method blocks."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import ColumnElement, Connection, Engine, delete, func, insert, select, update
from sqlalchemy.exc import SQLAlchemyError

from sandboxd.errors import Refusal
from sandboxd.store.database import open_database
from sandboxd.store.schema import holds, spend

WINDOW_MINUTES = 24 * 60
KEPT_MINUTES = 90 * WINDOW_MINUTES
LEASE_SECONDS = 30  # a hold that is not renewed in this time belongs to a dead daemon
MAX_CHARGE = 10**17  # so that no sum overflows

Account = tuple[int, str]  # a caller's uid and a budget key


class Ledger:
    def __init__(self, path: str, clock: Callable[[], float] = time.time) -> None:
        self._path, self._clock = path, clock
        self._engine: Engine | None = None
        with self._transaction() as store:
            store.execute(delete(spend).where(spend.c.minute < self._minute() - KEPT_MINUTES))

    def try_hold(self, account: Account, cap: int, run: str, call: int, wanted: int) -> int | None:
        """All of `wanted` if it fits; None if it must wait for others to settle; or else whatever is left."""
        with self._transaction() as store:
            self._charge_holds(store, holds.c.expires < self._clock())
            ours = (holds.c.owner == account[0], holds.c.budget_key == account[1])
            held: list[int] = list(store.scalars(select(holds.c.amount).where(*ours)))
            left = cap - self._spent(store, account)
            if held and sum(held) + wanted > left > 0:
                return None
            if amount := max(0, min(wanted, left)):
                row = {"run": run, "call": call, "owner": account[0], "budget_key": account[1], "amount": amount}
                store.execute(insert(holds), row | {"expires": self._clock() + LEASE_SECONDS})
            return amount

    def settle(self, account: Account, run: str, call: int, charged: int) -> None:
        with self._transaction() as store:
            store.execute(delete(holds).where(holds.c.run == run, holds.c.call == call))
            self._charge(store, account, charged)

    def renew(self, run: str) -> None:
        with self._transaction() as store:
            store.execute(update(holds).where(holds.c.run == run).values(expires=self._clock() + LEASE_SECONDS))

    def close_run(self, account: Account, run: str) -> int:
        """Returns what the account has spent."""
        with self._transaction() as store:
            self._charge_holds(store, holds.c.run == run)
            return self._spent(store, account)

    def _charge_holds(self, store: Connection, which: ColumnElement[bool]) -> None:
        """Nobody will say what these calls cost, so they cost what they held."""
        for row in store.execute(delete(holds).where(which).returning(holds)).all():
            self._charge(store, (row.owner, row.budget_key), row.amount)

    def _charge(self, store: Connection, account: Account, amount: int) -> None:
        if amount := min(amount, MAX_CHARGE):
            row = {"owner": account[0], "budget_key": account[1], "minute": self._minute()}
            if not store.execute(update(spend).filter_by(**row).values(amount=spend.c.amount + amount)).rowcount:
                store.execute(insert(spend), row | {"amount": amount})

    def _spent(self, store: Connection, account: Account) -> int:
        recent = (
            spend.c.owner == account[0],
            spend.c.budget_key == account[1],
            spend.c.minute >= self._minute() - WINDOW_MINUTES,
        )
        return int(store.scalar(select(func.sum(spend.c.amount)).where(*recent)) or 0)

    def _minute(self) -> int:
        return int(self._clock() // 60)

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        try:
            self._engine = self._engine or open_database(self._path)
            with self._engine.begin() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = getattr(error, "orig", None) or type(error).__name__
            raise Refusal(f"cannot keep the daily budget in {self._path}: {cause}") from None
