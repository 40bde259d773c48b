"""The store's transactions and its clock, the same on SQLite and on PostgreSQL."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from sqlalchemy import Connection, inspect, text
from sqlalchemy.exc import SQLAlchemyError

from sandboxd.errors import Refusal
from sandboxd.store import Unreachable
from sandboxd.store.schema import REVISION


class _Backend(Protocol):
    name: str  # fit to be shown

    def begin(self, turn: str | None) -> AbstractContextManager[Connection]:
        """With no turn, it only reads."""

    def now(self) -> float: ...

    def may_pass(self, error: BaseException) -> bool: ...

    def close(self) -> None: ...


class Database:
    """Any thread may use it. It connects, and brings the tables up to date, on first use."""

    def __init__(self, place: str) -> None:
        """`place` is a PostgreSQL URL or an SQLite file's path."""
        self.is_shared = place.startswith(("postgresql://", "postgres://"))
        if self.is_shared:
            from sandboxd.store.postgres import Postgres

            self._backend: _Backend = Postgres(place)
        else:
            from sandboxd.store.sqlite import Sqlite

            self._backend = Sqlite(place)
        self.name = self._backend.name
        self._is_current, self._migrating = False, threading.Lock()

    def transaction(self, turn: str = "general") -> AbstractContextManager[Connection]:
        """Writers that name the same turn go one at a time, across all daemons. Raises Refusal."""
        return self._begin(turn)

    def reading(self) -> AbstractContextManager[Connection]:
        """One snapshot, which holds up no writer. Raises Refusal."""
        return self._begin(None)

    def now(self) -> float:
        """By the store's clock, since those of a fleet's machines may differ. Call it within a transaction."""
        return self._backend.now()

    def close(self) -> None:
        self._backend.close()

    @contextmanager
    def _begin(self, turn: str | None) -> Iterator[Connection]:
        try:
            if not self._is_current:
                self._bring_up_to_date()
            with self._backend.begin(turn) as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = getattr(error, "orig", None)
            said = " ".join(str(cause or type(error).__name__).partition("\n")[0].split())  # later lines quote rows
            kind = Unreachable if self._backend.may_pass(cause or error) else Refusal
            raise kind(f"cannot use the store at {self.name}: {said}") from None

    def _bring_up_to_date(self) -> None:
        with self._backend.begin(None) as connection:
            revision = self._revision(connection)
        if revision != REVISION:
            with self._migrating, self._backend.begin("schema") as connection:
                if self._revision(connection) != REVISION:
                    _migrate(connection)
        self._is_current = True

    def _revision(self, connection: Connection) -> str:
        is_stamped = inspect(connection).has_table("alembic_version")
        revision: str = (is_stamped and connection.scalar(text("SELECT version_num FROM alembic_version"))) or ""
        if revision > REVISION:
            raise Refusal(f"{self.name} was written by a newer sandboxd; upgrade this one")
        return revision


def storable(words: str) -> str:
    """PostgreSQL takes no NUL, and neither engine takes half a surrogate pair."""
    return words.replace("\0", "\ufffd").encode(errors="replace").decode()


def _migrate(connection: Connection) -> None:
    from alembic import command, config  # as slow again to import

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "sandboxd.store:migrations")
    command.upgrade(settings, REVISION)
