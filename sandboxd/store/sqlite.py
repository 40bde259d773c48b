"""The store as a file, which the daemons of one state directory share."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Connection, QueuePool, create_engine

from sandboxd.errors import Refusal, explain

BUSY_SECONDS = 30


class Sqlite:
    def __init__(self, path: str) -> None:
        self.name = path
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=QueuePool)

    @contextmanager
    def begin(self, turn: str | None) -> Iterator[Connection]:
        """SQLite has one lock for all turns. Taken at the start, it cannot be refused halfway."""
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if turn else "BEGIN")
            yield connection

    def now(self) -> float:
        return time.time()

    def may_pass(self, error: BaseException) -> bool:
        return _is_busy(error)

    def close(self) -> None:
        self._engine.dispose()

    def _connect(self) -> sqlite3.Connection:
        try:
            with suppress(FileExistsError):  # closing a descriptor of it would drop this process's locks
                os.close(os.open(self.name, os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            raise Refusal(f"cannot use the store at {explain(error)}") from None
        connection = sqlite3.connect(self.name, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            _let_readers_and_writers_overlap(connection)
            connection.execute("PRAGMA synchronous = FULL")  # a charge outlives a power cut, however SQLite was built
        except sqlite3.Error:
            connection.close()
            raise
        return connection


def _let_readers_and_writers_overlap(connection: sqlite3.Connection) -> None:
    """If two daemons switch a file at once, SQLite fails one of them without waiting."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").close()
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _is_busy(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
