"""The store as a PostgreSQL database, which a fleet shares."""

import logging
import os
import socket
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection, create_engine, exc

from sandboxd.errors import Refusal

try:
    import psycopg
except ImportError:
    raise Refusal("`store` needs PostgreSQL's client library here: install libpq5") from None

logging.getLogger("psycopg").setLevel(logging.ERROR)  # its warnings repeat what it raises

CONNECT_SECONDS = 5
TRANSACTION_SECONDS = 30
UNHEARD_SECONDS = 8  # after which a connection is half open; well within the time that a run waits for the store
STALLED_SECONDS = 10  # after which a daemon that has gone quiet in a transaction loses its turn
_LOCKS = 0x73627864  # ours, among the database's advisory locks

# Set for each transaction and not for the session, so that a pooler may stand between.
_SETTINGS = f"""
    SELECT set_config('idle_in_transaction_session_timeout', '{STALLED_SECONDS}s', true),
           set_config('statement_timeout', '{TRANSACTION_SECONDS}s', true),
           set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true),
           CAST(extract(epoch FROM clock_timestamp()) AS float8) AS now
"""


class Postgres:
    def __init__(self, url: str) -> None:
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):  # it would quote the password
            raise Refusal("the operator's `store` is not a URL that libpq reads; check its parameters") from None
        port = f":{given['port']}" if given.get("port") else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        usual = {"connect_timeout": CONNECT_SECONDS, "application_name": "sandboxd"}
        probing = {"keepalives_idle": 5, "keepalives_interval": 1, "tcp_user_timeout": UNHEARD_SECONDS * 1000}
        settings: dict[str, Any] = usual | probing | given | {"client_encoding": "utf8"}
        self._dial = partial(psycopg.connect, prepare_threshold=None, **settings)
        # Whatever the server's default, a writer must see what the one before it committed.
        self._engine = create_engine(
            "postgresql+psycopg://", creator=self._connect, isolation_level="READ COMMITTED", use_native_hstore=False
        )
        self._silence = 0.0, ""  # until when no attempt is made, and why
        self._clock = threading.local()  # or one thread's late reply would set back another's clock

    @contextmanager
    def begin(self, turn: str | None) -> Iterator[Connection]:
        for may_be_stale in (True, False):  # a pooled connection does not know that the server has restarted
            with self._engine.connect() as connection, _deadline(connection):
                try:
                    self._open(connection, turn)
                except exc.DBAPIError as error:
                    if may_be_stale and error.connection_invalidated:
                        continue
                    raise
                try:
                    yield connection
                    connection.commit()
                    return
                finally:
                    with suppress(exc.DBAPIError):  # here, where the deadline holds
                        connection.rollback()

    def now(self) -> float:
        return time.monotonic() + float(self._clock.ahead)

    def may_pass(self, error: BaseException) -> bool:
        """A primary that has become a standby is read-only."""
        passing = psycopg.errors.IdleInTransactionSessionTimeout, psycopg.errors.ReadOnlySqlTransaction
        return isinstance(error, (psycopg.OperationalError, exc.TimeoutError, *passing))

    def close(self) -> None:
        self._engine.dispose()

    def _connect(self) -> psycopg.Connection[Any]:
        """After a failure that took long, the work that has queued up behind it fails at once."""
        if (began := time.monotonic()) < self._silence[0]:
            raise psycopg.OperationalError(self._silence[1])
        try:
            return self._dial()
        except psycopg.OperationalError as error:
            if time.monotonic() > began + 1:
                self._silence = time.monotonic() + 1, str(error)
            raise

    def _open(self, connection: Connection, turn: str | None) -> None:
        if not turn:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        self._clock.ahead = connection.exec_driver_sql(_SETTINGS).one().now - time.monotonic()
        if turn:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCKS}, {zlib.crc32(turn.encode()) >> 1})")


@contextmanager
def _deadline(connection: Connection) -> Iterator[None]:
    """libpq would wait for ever on a server that is connected but silent."""

    def hang_up() -> None:
        with suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)

    driver: Any = connection.connection.driver_connection
    with socket.socket(fileno=os.dup(driver.fileno())) as line:
        (timer := threading.Timer(TRANSACTION_SECONDS, hang_up)).start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
