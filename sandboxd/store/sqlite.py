"""The store as a file, which the daemons of one state directory share."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from sqlalchemy import Connection, QueuePool, create_engine

from sandboxd.errors import Refusal
from sandboxd.store import Unreachable

BUSY_SECONDS = 30


class Sqlite:
    def __init__(self, path: str) -> None:
        self.name = path
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=QueuePool)

    @contextmanager
    def begin(self, turn: str | None) -> Iterator[Connection]:
        """SQLite has one lock for all turns. Taken at the start, it cannot be refused halfway."""
        with ExitStack() as undo:
            try:
                connection = undo.enter_context(self._engine.connect())
                if turn:
                    self._exclude_writers(undo)
            except BlockingIOError:
                raise Unreachable(f"cannot use the store at {self.name}: another daemon has it locked") from None
            except OSError as error:
                raise Refusal(f"cannot use the store at {self.name}: {error.strerror}") from None
            with connection.begin():
                connection.exec_driver_sql("BEGIN IMMEDIATE" if turn else "BEGIN")
                yield connection

    def now(self) -> float:
        return time.time()

    def may_pass(self, error: BaseException) -> bool:
        return _is_busy(error)

    def close(self) -> None:
        self._engine.dispose()

    def _exclude_writers(self, undo: ExitStack) -> None:
        """SQLite unlocks the file before a checkpoint. Until 3.51.3, a write during one can corrupt it."""
        undo.callback(os.close, lock := os.open(f"{self.name}-turn", os.O_RDWR | os.O_CREAT, 0o600))
        _patiently(lambda: fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))

    def _connect(self) -> sqlite3.Connection:
        with suppress(FileExistsError):
            os.mknod(self.name, 0o600)  # with no descriptor, since closing one would drop this process's locks
        connection = sqlite3.connect(self.name, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            # So that readers hold up no writer. If two daemons switch a file at once, SQLite fails one without waiting.
            _patiently(lambda: connection.execute("PRAGMA journal_mode = WAL").close())
            connection.execute("PRAGMA synchronous = FULL")  # a charge outlives a power cut, however SQLite was built
        except sqlite3.Error:
            connection.close()
            raise
        return connection


def _patiently(attempt: Callable[[], object]) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            attempt()
            return
        except (sqlite3.OperationalError, BlockingIOError) as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.002)


def _is_busy(error: BaseException) -> bool:
    return isinstance(error, BlockingIOError) or getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
