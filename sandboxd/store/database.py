"""Opens the store and brings it up to date."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, inspect, text
from sqlalchemy.exc import SQLAlchemyError

from sandboxd import linux
from sandboxd.errors import Refusal
from sandboxd.store.schema import REVISION

BUSY_SECONDS = 30


class Database:
    def __init__(self, path: str) -> None:
        self._path = path
        self._engine: Engine | None = None

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        try:
            self._engine = self._engine or open_database(self._path)
            with self._engine.begin() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = getattr(error, "orig", None) or type(error).__name__
            raise Refusal(f"cannot keep the daily budget in {self._path}: {cause}") from None


def open_database(path: str) -> Engine:
    """Every transaction takes the write lock at its start, so that daemons which share the file take turns."""
    with linux.closing(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)):
        engine = create_engine(URL.create("sqlite", database=path), connect_args={"timeout": BUSY_SECONDS})

    @event.listens_for(engine, "connect")
    def leave_transactions_to_us(connection: Any, _record: object) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode = PERSIST")  # WAL cannot be switched on while another daemon starts
        connection.execute("PRAGMA synchronous = FULL")  # a charge outlives a power cut, however SQLite was built

    @event.listens_for(engine, "begin")
    def lock(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    with engine.begin() as connection:
        is_stamped = inspect(connection).has_table("alembic_version")
        revision = connection.scalar(text("SELECT version_num FROM alembic_version")) if is_stamped else ""
        if revision > REVISION:
            raise Refusal(f"{path} was written by a newer sandboxd; upgrade this one")
        if revision != REVISION:
            _migrate(connection)
    return engine


def _migrate(connection: Connection) -> None:
    from alembic import command, config  # as slow again to import

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "sandboxd.store:migrations")
    command.upgrade(settings, REVISION)
