"""Immutable calibration versions and the history of which was active, in SQLite or PostgreSQL.

Rows are only ever added, each change in one transaction. Every row belongs to a scope, which names the model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sql
from sqlalchemy import Column, Connection, Integer, Table, Text, func, select
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from ...calibrators import Calibration
from ..errors import RefusalError, StoreError

FORMAT = 1
IN_MEMORY = "sqlite://"

_schema = sql.MetaData()
_meta = Table("calibserve_meta", _schema, Column("format", Integer, nullable=False))
_versions = Table(
    "calibserve_versions",
    _schema,
    Column("scope", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("created", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("method", Text, nullable=False),
    Column("rows", Integer, nullable=False),
    Column("passes", Integer, nullable=False),
    Column("calibration", Text, nullable=False),
)
_activations = Table(
    "calibserve_activations",
    _schema,
    Column("id", Integer, primary_key=True),
    Column("scope", Text, nullable=False, index=True),
    Column("version", Integer, nullable=False),
    Column("time", Text, nullable=False),
    Column("cause", Text, nullable=False),
    Column("returns_to", Integer),  # The activation that a rollback from this one restores.
)

_WRITE_LOCK = 0x63616C6962  # Any number, the same on every replica.
# A database that has gone silent must turn into an error, not a wait.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": "2",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}


@dataclass(frozen=True, eq=False)
class Version:
    number: int | None
    calibration: Calibration
    created: datetime | None = None
    reason: str = ""


class Store:
    def __init__(self, url: str, scope: str) -> None:
        self._engine, self._scope = _connect(url), scope
        with self._transaction(write=True) as connection:
            _schema.create_all(connection)
            found = connection.scalar(select(_meta.c.format))
            if found is None:
                connection.execute(_meta.insert().values(format=FORMAT))
            elif found != FORMAT:
                raise StoreError(f"the store has format {found}, and this release reads {FORMAT}; upgrade calibserve")

    def active_number(self) -> int | None:
        with self._transaction() as connection:
            latest = self._latest(connection)
        return None if latest is None else int(latest.version)

    def get(self, number: int) -> Version:
        with self._transaction() as connection:
            return self._get(connection, number)

    def listing(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """A line for each version, and one for each activation, newest first."""
        v, a = _versions.c, _activations.c
        versions = select(v.number.label("version"), v.created, v.method, v.rows, v.passes, v.reason)
        activations = select(a.version, a.time, a.cause)
        with self._transaction() as connection:
            history = connection.execute(activations.where(a.scope == self._scope).order_by(a.id.desc())).all()
            stored = connection.execute(versions.where(v.scope == self._scope).order_by(v.number.desc())).all()
        return [row._asdict() for row in stored], [row._asdict() for row in history]

    def add(
        self, calibration: Calibration, reason: str, activate: bool, over: int | Literal["any"] | None = "any"
    ) -> tuple[Version, bool]:
        """Store a version, and say whether it became active. It does so only if version `over` still is."""
        with self._transaction(write=True) as connection:
            latest = self._latest(connection)
            if activate and over not in ("any", active := latest and latest.version):
                activate = False
                reason = f"version {active} became active during the refit, so the comparison no longer holds"
            version = self._insert(connection, calibration, reason)
            if activate:
                self._record(connection, version.number, "refit", latest and latest.id)
        return version, activate

    def seed(self, calibration: Calibration, reason: str) -> None:
        """Activate a first version, unless one has ever been active."""
        with self._transaction(write=True) as connection:
            if self._latest(connection) is None:
                self._record(connection, self._insert(connection, calibration, reason).number, "shipped", None)

    def start_with(self, calibration: Calibration, reason: str) -> None:
        """Activate a file given at start-up, once: restarting with the same file must not undo a later refit."""
        with self._transaction(write=True) as connection:
            previous = self._latest(connection, _activations.c.cause == "start-up")
            if previous is None or self._get(connection, previous.version).calibration != calibration:
                latest = self._latest(connection)
                self._record(
                    connection, self._insert(connection, calibration, reason).number, "start-up", latest and latest.id
                )

    def activate(self, number: int) -> Version:
        with self._transaction(write=True) as connection:
            version, latest = self._get(connection, number), self._latest(connection)
            if latest is None or latest.version != number:
                self._record(connection, number, "activate", latest and latest.id)
        return version

    def roll_back(self) -> Version:
        """Undo the latest activation. Repeated, it walks back through the history."""
        with self._transaction(write=True) as connection:
            latest = self._latest(connection)
            earlier = latest and self._latest(connection, _activations.c.id == latest.returns_to)
            if earlier is None:
                raise RefusalError(409, "no version was active before this one; activate one by its number instead")
            self._record(connection, earlier.version, "rollback", earlier.returns_to)
            return self._get(connection, earlier.version)

    def close(self) -> None:
        self._engine.dispose()

    def _latest(self, connection: Connection, *conditions: Any) -> Any:
        query = select(_activations).where(_activations.c.scope == self._scope, *conditions)
        return connection.execute(query.order_by(_activations.c.id.desc()).limit(1)).first()

    def _get(self, connection: Connection, number: int) -> Version:
        query = select(_versions).where(_versions.c.scope == self._scope, _versions.c.number == number)
        if (row := connection.execute(query).first()) is None:
            raise RefusalError(404, f"this model has no calibration version {number}; see GET /admin/calibrations")
        return Version(
            number, Calibration.parse(row.calibration.encode()), datetime.fromisoformat(row.created), row.reason
        )

    def _insert(self, connection: Connection, calibration: Calibration, reason: str) -> Version:
        last = connection.scalar(select(func.max(_versions.c.number)).where(_versions.c.scope == self._scope))
        number, created = (last or 0) + 1, _now()
        row = calibration.model_dump(include={"method", "rows", "passes"}) | {
            "calibration": calibration.model_dump_json()
        }
        connection.execute(
            _versions.insert().values(scope=self._scope, number=number, created=created, reason=reason, **row)
        )
        return Version(number, calibration, datetime.fromisoformat(created), reason)

    def _record(self, connection: Connection, version: int | None, cause: str, returns_to: int | None) -> None:
        row = {"scope": self._scope, "version": version, "time": _now(), "cause": cause, "returns_to": returns_to}
        connection.execute(_activations.insert().values(row))

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[Connection]:
        """Writers take turns across all replicas."""
        try:
            with self._engine.begin() as connection:
                if write and connection.dialect.name == "sqlite":
                    connection.exec_driver_sql("BEGIN IMMEDIATE")
                elif write:
                    # Neither waiting for the lock, nor a replica that hangs while it has it, may last.
                    connection.exec_driver_sql("SET LOCAL lock_timeout = '15s'")
                    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10s'")
                    connection.execute(select(func.pg_advisory_xact_lock(_WRITE_LOCK)))
                yield connection
        except SQLAlchemyError as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StoreError(f"the calibration store is unavailable ({cause}); check it, then retry") from error


def exists(url: str) -> bool:
    """False only for an SQLite file that opening the store would create."""
    parsed = _parse(url)
    return parsed.get_backend_name() != "sqlite" or Path(parsed.database or "").is_file()


def _parse(url: str) -> sql.URL:
    try:
        parsed = sql.make_url(url)
    except (ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.get_backend_name() not in ("sqlite", "postgresql", "postgres"):
        # The address is not repeated, since it may hold a password.
        raise StoreError("--store takes sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE")
    return parsed


def _connect(url: str) -> sql.Engine:
    parsed = _parse(url)
    if parsed.get_backend_name() != "sqlite":
        parsed = parsed.set(drivername="postgresql+psycopg", query=_POSTGRES_TIMEOUTS | dict(parsed.query))
        return sql.create_engine(parsed, pool_pre_ping=True, pool_size=2, pool_timeout=5)
    if parsed.database in (None, "", ":memory:"):
        one_connection = {"poolclass": sql.QueuePool, "pool_size": 1, "max_overflow": 0}
        return sql.create_engine(IN_MEMORY, connect_args={"check_same_thread": False}, **one_connection)
    return sql.create_engine(parsed.set(drivername="sqlite"))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
