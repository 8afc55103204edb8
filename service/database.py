"""Transactions on SQLite or PostgreSQL. A database that fails or falls silent soon gives a `StoreError`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psycopg
import sqlalchemy as sql
from sqlalchemy import Connection
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from .errors import StoreError

IN_MEMORY = "sqlite://"

_WRITE_LOCK = 0x63616C6962  # Any number will do, if it is the same on every replica and in every release.
_STATEMENT_SECONDS = 5
_SQLITE_LOCK_SECONDS = 15  # Deleting a large audit sample locks the whole file for some seconds.


class Database:
    def __init__(self, url: str, *, read_only: bool = False) -> None:
        self._url = _parse(url)
        self._engine = _sqlite(self._url, read_only) if self.is_sqlite else _postgresql(self._url)

    @property
    def is_sqlite(self) -> bool:
        return self._url.get_backend_name() == "sqlite"

    @property
    def address(self) -> str | None:
        """The address without its secrets, or None for a database in memory."""
        if not self.is_sqlite:
            return self._url.set(query={}).render_as_string(hide_password=True)
        return None if _is_in_memory(self._url) else f"sqlite:///{Path(str(self._url.database)).resolve()}"

    def has_table(self, table: sql.Table) -> bool:
        """Look without creating anything, not even an SQLite file."""
        if self.is_sqlite and not _is_in_memory(self._url) and not Path(str(self._url.database)).exists():
            return False
        with self.transaction() as connection:
            return sql.inspect(connection).has_table(table.name)

    @contextmanager
    def transaction(self, *, exclusive: bool = False) -> Iterator[Connection]:
        """Exclusive transactions take turns across all replicas."""
        try:
            with self._engine.begin() as connection:
                if exclusive and self.is_sqlite:
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                elif exclusive:
                    # The server itself ends the wait for the lock, and frees the lock of a replica that hangs.
                    connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_STATEMENT_SECONDS - 1}s'")
                    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10s'")
                    connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_WRITE_LOCK)))
                yield connection
        except SQLAlchemyError as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StoreError(f"the calibration store is unavailable ({cause}); check it, then retry") from error

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """A transaction whose reads all see the database as it was at one moment."""
        with self.transaction() as connection:
            connection.exec_driver_sql("BEGIN" if self.is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def close(self) -> None:
        self._engine.dispose()


class _ImpatientConnection(psycopg.Connection[Any]):
    """The kernel answers keep-alives even for a frozen server process, so only the client can time a statement out."""

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or _STATEMENT_SECONDS)
        except psycopg.errors._WaitTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"it gave no answer in {_STATEMENT_SECONDS} seconds") from None


def _postgresql(url: sql.URL) -> sql.Engine:
    url = url.set(drivername="postgresql+psycopg", query={"connect_timeout": "2", **url.query})
    engine = sql.create_engine(url, pool_pre_ping=True, pool_size=3, pool_timeout=_STATEMENT_SECONDS)

    @sql.event.listens_for(engine, "do_connect")
    def connect(_dialect: object, _record: object, arguments: list[Any], options: dict[str, Any]) -> object:
        # A transaction pooler gives each transaction any server connection, which may lack our prepared statements.
        return _ImpatientConnection.connect(*arguments, **options, prepare_threshold=None)

    return engine


def _sqlite(url: sql.URL, read_only: bool) -> sql.Engine:
    if _is_in_memory(url):
        one_connection = {"poolclass": sql.QueuePool, "pool_size": 1, "max_overflow": 0}
        return sql.create_engine(IN_MEMORY, connect_args={"check_same_thread": False}, **one_connection)
    if read_only:
        url = url.set(database=f"file:{quote(str(url.database))}", query={"mode": "ro", "uri": "true"})
    return sql.create_engine(url.set(drivername="sqlite"), connect_args={"timeout": _SQLITE_LOCK_SECONDS})


def _is_in_memory(url: sql.URL) -> bool:
    return url.database in (None, "", ":memory:")


def _parse(url: str) -> sql.URL:
    try:
        parsed = sql.make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.get_backend_name() not in ("sqlite", "postgresql", "postgres"):
        # The message does not repeat the address, since it may hold a password.
        raise StoreError("--store takes sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE")
    return parsed
