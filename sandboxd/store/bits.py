"""The bits that enclaves were paid in the last 24 hours, by caller and repository. Every method blocks."""

from collections.abc import Callable
from datetime import UTC, datetime

from sqlalchemy import delete, func, insert, select

from sandboxd.errors import Refusal
from sandboxd.records.result import BitBalance
from sandboxd.store.database import Database
from sandboxd.store.schema import bits

WINDOW_SECONDS = 24 * 3600


class Bits:
    def __init__(self, database: Database, clock: Callable[[], float] | None = None) -> None:
        self._database, self._clock = database, clock or database.now

    def pay(self, account: tuple[int, str], amount: int, limit: int, payment: str | None = None) -> None:
        """It is on the disk when this returns. Raises Refusal. With a name, it may be repeated."""
        with self._database.transaction("bits") as store:
            now, row = self._clock(), {"owner": account[0], "repository": account[1]}
            if payment and store.execute(select(bits).filter_by(**row, payment=payment)).first():
                return
            store.execute(delete(bits).filter_by(**row).where(bits.c.time <= now - WINDOW_SECONDS))
            spent = store.scalar(select(func.sum(bits.c.amount)).select_from(bits).filter_by(**row)) or 0
            if spent + amount > limit:
                raise Refusal(f"it costs {amount} bits, and {spent} of the {limit} for 24 hours are spent")
            store.execute(insert(bits), row | {"time": now, "amount": amount, "daily_limit": limit, "payment": payment})

    def balances(self, owner: int) -> list[BitBalance]:
        """Each against the limit of the run that last paid."""
        found: dict[str, BitBalance] = {}
        with self._database.reading() as store:
            recent = select(bits).filter_by(owner=owner).where(bits.c.time > self._clock() - WINDOW_SECONDS)
            for row in store.execute(recent.order_by(bits.c.repository, bits.c.time)):
                returns = datetime.fromtimestamp(int(row.time) + 1 + WINDOW_SECONDS, UTC)
                balance = found.setdefault(row.repository, BitBalance(row.repository, 0, 0, 0, returns))
                balance.spent += row.amount
                balance.limit, balance.left = row.daily_limit, max(0, row.daily_limit - balance.spent)
        return [*found.values()]
