"""Who holds each of a caller's leases, and who waits. Every method blocks, and may be repeated."""

from datetime import UTC, datetime

from sqlalchemy import Connection, delete, insert, select, update

from sandboxd.store.database import Database
from sandboxd.store.lease_types import Claimant
from sandboxd.store.schema import leases

MAX_LISTED = 10_000
_TURN = "leases"


class Ticket:
    """One run's place in the line for one lease."""

    def __init__(self, database: Database, owner: int, name: str, run: str, expiry: float) -> None:
        self._database, self._run, self._expiry = database, run, expiry
        self._lease: dict[str, object] = {"owner": owner, "name": name}
        self._row = self._lease | {"run": run}

    def try_take(self, machine: str) -> list[Claimant]:
        """Joins the line, or stays in it. Returns those who are ahead; with none, the lease is held."""
        with self._database.transaction(_TURN) as store:
            now, own = self._database.now(), update(leases).filter_by(**self._row)
            store.execute(delete(leases).where(leases.c.expires < now))
            line = _line(store, now, **self._lease)
            place = next((at for at, each in enumerate(line) if each.run == self._run), len(line))
            state = {"is_held": place == 0, "since": now, "expires": now + self._expiry}
            if place == len(line):
                store.execute(insert(leases), self._row | state | {"machine": machine})
            elif place == 0:
                store.execute(own.values(state))
            else:  # most looks need write nothing
                is_due = leases.c.expires < now + self._expiry * 5 / 6
                store.execute(own.where(is_due).values(expires=state["expires"]))
            return line[:place]

    def renew(self) -> bool:
        """False if it has been lost."""
        with self._database.transaction(_TURN) as store:
            held = update(leases).filter_by(**self._row, is_held=True)
            return bool(store.execute(held.values(expires=self._database.now() + self._expiry)).rowcount)

    def release(self) -> None:
        with self._database.transaction(_TURN) as store:
            store.execute(delete(leases).filter_by(**self._row))


def listing(database: Database, owner: int, name: str = "") -> list[Claimant]:
    with database.reading() as store:
        return _line(store, database.now(), owner=owner, **({"name": name} if name else {}))


def _line(store: Connection, now: float, **which: object) -> list[Claimant]:
    """The holder is first whatever the clock has done since."""
    order = leases.c.name, leases.c.is_held.desc(), leases.c.since, leases.c.run
    live = select(leases).filter_by(**which).where(leases.c.expires >= now).order_by(*order).limit(MAX_LISTED)
    return [
        Claimant(row.name, "held" if row.is_held else "waiting", row.run, row.machine, _time(row.since))
        for row in store.execute(live)
    ]


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)
