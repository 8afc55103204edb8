"""One model's calibration versions, and the history of which was active.

Rows are only ever added, and each change is one transaction. Outside this file, "uncalibrated" has the number None.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, func, select

from ...calibrators import Calibration, DataError
from ..database import Database
from ..errors import ConflictError, UnknownVersionError
from ..schema import activations, versions, whole_versions
from .versions import NO_VERSION, Version


@dataclass(frozen=True)
class VersionLine:
    version: int
    active: bool
    created: str
    method: str
    rows: int
    passes: int
    reason: str


@dataclass(frozen=True)
class Activation:
    version: int | None
    time: str
    cause: str


@dataclass(frozen=True)
class History:
    active: int | None
    rollback_to: int | None
    """The version that a rollback would restore, or null if it would leave the service uncalibrated."""
    can_roll_back: bool
    versions: list[VersionLine]
    activations: list[Activation]


class _Target(NamedTuple):
    """An activation that a rollback can restore."""

    version: int
    returns_to: int | None


class Store:
    def __init__(self, database: Database, scope: str) -> None:
        self.database, self.scope = database, scope
        self._has_whole_versions = database.has_table(whole_versions)  # A store of format 1 that is only read has not.

    def active_number(self) -> int | None:
        with self.database.transaction() as connection:
            return _active(self._latest(connection))

    def was_ever_active(self) -> bool:
        with self.database.transaction() as connection:
            return self._latest(connection) is not None

    def get(self, number: int | None) -> Version:
        with self.database.transaction() as connection:
            return self._get(connection, number)

    def first_dropout_digest(self) -> str | None:
        """The dropout of the earliest version that recorded one."""
        if not self._has_whole_versions:
            return None
        digest = whole_versions.c.dropout_digest
        query = select(digest).where(self._owns(whole_versions), digest.is_not(None)).order_by(whole_versions.c.number)
        with self.database.transaction() as connection:
            found: str | None = connection.scalar(query.limit(1))
        return found

    def history(self) -> History:
        """Every version and every activation, newest first."""
        v, a = versions.c, activations.c
        stored = select(v.number, v.created, v.method, v.rows, v.passes, v.reason).where(self._owns(versions))
        with self.database.snapshot() as connection:
            changes = connection.execute(select(activations).where(self._owns(activations)).order_by(a.id.desc())).all()
            rows = connection.execute(stored.where(v.number > 0).order_by(v.number.desc())).all()
            latest = changes[0] if changes else None
            target = self._rollback_target(connection, latest)
        return History(
            active=_active(latest),
            rollback_to=_active(target),
            can_roll_back=target is not None,
            versions=[VersionLine(number, number == _active(latest), *rest) for number, *rest in rows],
            activations=[Activation(_active(change), change.time, change.cause) for change in changes],
        )

    def add(
        self, calibration: Calibration, reason: str, activate: bool, over: int | Literal["any"] | None = "any"
    ) -> tuple[Version, bool]:
        """Store a version, and say whether it became active. It does so only while version `over` is active."""
        with self.database.transaction(exclusive=True) as connection:
            if activate and over not in ("any", _active(self._latest(connection))):
                activate = False
                reason = "the active version changed during the refit, so the comparison no longer holds; refit again"
            version = self._insert(connection, calibration, reason)
            if activate:
                self._activate(connection, version.number, "refit")
        return version, activate

    def seed(self, calibration: Calibration, reason: str) -> None:
        """Activate a first version, unless one has ever been active."""
        with self.database.transaction(exclusive=True) as connection:
            if self._latest(connection) is None:
                self._activate(connection, self._insert(connection, calibration, reason).number, "shipped")

    def start_with(self, calibration: Calibration, reason: str) -> None:
        """Activate a file that was given at start-up, unless it has been active before. So a restart undoes nothing."""
        once_active = select(activations.c.version).where(self._owns(activations))
        alike = select(versions.c.calibration).where(
            self._owns(versions),
            versions.c.number.in_(once_active),
            versions.c.method == calibration.method,
            versions.c.rows == calibration.rows,
        )
        with self.database.transaction(exclusive=True) as connection:
            if not any(_is_stored_as(calibration, text) for text in connection.scalars(alike).all()):
                self._activate(connection, self._insert(connection, calibration, reason).number, "start-up")

    def activate(self, number: int) -> None:
        with self.database.transaction(exclusive=True) as connection:
            if _active(self._latest(connection)) != number:
                self._activate(connection, number, "activate")

    def roll_back(self, over: int | None) -> None:
        """Undo the latest activation, if version `over` is still the active one."""
        with self.database.transaction(exclusive=True) as connection:
            latest = self._latest(connection)
            if over != _active(latest):
                raise ConflictError("the active version is not the one that was to be rolled back, so nothing changed")
            if (target := self._rollback_target(connection, latest)) is None:
                raise ConflictError(
                    "there is nothing earlier to roll back to; activate a version by its number instead"
                )
            if target.version == 0 and self._row(connection, versions, 0) is None:
                self._insert_format_1(connection, 0, NO_VERSION.calibration, "uncalibrated")
            self._record(connection, target.version, "rollback", target.returns_to)

    def _rollback_target(self, connection: Connection, latest: Any) -> _Target | None:
        if latest is None or (latest.returns_to is None and latest.version == 0):
            return None
        earlier = self._latest(connection, activations.c.id == latest.returns_to)
        return _Target(earlier.version, earlier.returns_to) if earlier else _Target(0, None)

    def _get(self, connection: Connection, number: int | None) -> Version:
        if number is None:
            return NO_VERSION
        if (row := self._row(connection, versions, number)) is None:
            raise UnknownVersionError(f"this model has no calibration version {number}; see GET /admin/calibrations")
        whole = self._row(connection, whole_versions, number) if self._has_whole_versions else None
        try:
            calibration = Calibration.parse((whole or row).calibration.encode())
        except DataError as error:
            raise ConflictError(f"version {number} cannot be read ({error}); refit, or activate another") from None
        return Version(number, calibration, datetime.fromisoformat(row.created), row.reason)

    def _insert(self, connection: Connection, calibration: Calibration, reason: str) -> Version:
        number = (connection.scalar(select(func.max(versions.c.number)).where(self._owns(versions))) or 0) + 1
        created = self._insert_format_1(connection, number, calibration, reason)
        whole = {"dropout_digest": calibration.dropout_digest, "calibration": calibration.model_dump_json()}
        connection.execute(whole_versions.insert().values(scope=self.scope, number=number, **whole))
        return Version(number, calibration, datetime.fromisoformat(created), reason)

    def _insert_format_1(self, connection: Connection, number: int, calibration: Calibration, reason: str) -> str:
        row: dict[str, Any] = {
            "method": calibration.method,
            "rows": calibration.rows,
            "passes": calibration.passes or 0,
        }
        row |= {"created": _now(), "reason": reason, "calibration": calibration.as_format_1()}
        connection.execute(versions.insert().values(scope=self.scope, number=number, **row))
        return str(row["created"])

    def _activate(self, connection: Connection, number: int | None, cause: str) -> None:
        latest = self._latest(connection)
        self._record(connection, number, cause, latest and latest.id)

    def _record(self, connection: Connection, number: int | None, cause: str, returns_to: int | None) -> None:
        row = {"scope": self.scope, "version": number, "time": _now(), "cause": cause, "returns_to": returns_to}
        connection.execute(activations.insert().values(row))

    def _latest(self, connection: Connection, *conditions: ColumnElement[bool]) -> Any:
        query = select(activations).where(self._owns(activations), *conditions)
        return connection.execute(query.order_by(activations.c.id.desc()).limit(1)).first()

    def _row(self, connection: Connection, table: Table, number: int) -> Any:
        return connection.execute(select(table).where(self._owns(table), table.c.number == number)).first()

    def _owns(self, table: Table) -> ColumnElement[bool]:
        return table.c.scope == self.scope


def _active(activation: Any) -> int | None:
    return int(activation.version) if activation and activation.version else None


def _is_stored_as(calibration: Calibration, format_1_text: str) -> bool:
    """Format 1 is what every release writes, and its maps and data digest are enough to recognise a fit."""
    try:
        return Calibration.parse(format_1_text.encode()).as_format_1() == calibration.as_format_1()
    except DataError:
        return False


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
