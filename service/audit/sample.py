"""The audit sample in the store: the answers that were drawn, the model's outputs behind them, and their labels."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Connection, Row, bindparam, func, select

from ..database import Database
from ..schema import audit_answers, audit_outputs

T = TypeVar("T")

# Each limit holds once for labelled images and once for unlabelled ones, so that new draws never push labels out.
MAX_IMAGES = 100_000
MAX_BYTES = 2**30
MAX_DAYS = 30

_IDS_AT_ONCE = 500
_answers = audit_answers.c


class DrawnImage(NamedTuple):
    """One image's rows for the two tables."""

    answer: dict[str, Any]
    outputs: dict[str, Any]


class LabelledOutputs(NamedTuple):
    logits: NDArray[np.float32]
    features: NDArray[np.float32] | None
    labels: list[int]


class AuditSample:
    def __init__(self, database: Database, scope: str) -> None:
        self._database, self._scope = database, scope
        self._is_ours = _answers.scope == scope

    def add(self, draws: Sequence[DrawnImage]) -> None:
        """Adding a draw twice is harmless, so a write whose outcome is unknown can be repeated."""
        with self._database.transaction() as connection:
            for some in _in_groups(draws):
                ids = [draw.answer["id"] for draw in some]
                known = set(connection.scalars(select(_answers.id).where(_answers.id.in_(ids))))
                if new := [draw for draw in some if draw.answer["id"] not in known]:
                    connection.execute(audit_answers.insert().values(scope=self._scope), [draw.answer for draw in new])
                    connection.execute(audit_outputs.insert(), [draw.outputs for draw in new])

    def class_counts(self, ids: Sequence[str]) -> dict[str, int]:
        """For each id that is known and has not expired, the number of classes in its answer."""
        query = select(_answers.id, _answers.classes).where(self._is_ours, _age() < _days(MAX_DAYS))
        with self._database.transaction() as connection:
            rows = [row for some in _in_groups(ids) for row in connection.execute(query.where(_answers.id.in_(some)))]
        return {row.id: row.classes for row in rows}

    def set_labels(self, labels: Mapping[str, int]) -> None:
        update = audit_answers.update().where(_answers.id == bindparam("audit_id")).values(labelled=time.time())
        # Updating in the order of the ids keeps two replicas from locking each other's rows.
        rows = [{"audit_id": audit_id, "label": label} for audit_id, label in sorted(labels.items())]
        with self._database.transaction() as connection:
            for some in _in_groups(rows):
                connection.execute(update, some)

    def revision(self) -> tuple[Any, ...]:
        """A value that changes whenever the labels do."""
        query = select(func.count(), func.sum(_answers.labelled)).where(self._is_ours, _answers.labelled.is_not(None))
        with self._database.transaction() as connection:
            return tuple(connection.execute(query).one())

    def labelled(self, most: int, version: int | None = None) -> Sequence[Row[Any]]:
        """The latest labelled answers, of one version or of all, in the order that they were drawn."""
        of_version = [] if version is None else [_answers.version == version]
        return self._latest(list(_answers), most, _answers.labelled.is_not(None), *of_version)

    def drawn_around(self, labelled: Sequence[Row[Any]], most: int) -> Sequence[Row[Any]]:
        """The latest answers, labelled or not, of the period and the versions that these labels are from."""
        columns = [_answers.labelled, _answers.predicted, _answers.confidence, _answers.accepted, _answers.flagged]
        in_period = _answers.drawn.between(labelled[0].drawn, labelled[-1].drawn)
        return self._latest(columns, most, in_period, _answers.version.in_({row.version for row in labelled}))

    def outputs(self, labelled: Sequence[Row[Any]]) -> LabelledOutputs:
        """The outputs behind these answers. Callers of /v1/recalibrate may differ, so the commonest shape is taken."""
        shape = Counter((row.classes, row.size) for row in labelled).most_common(1)[0][0]
        label_of = {row.id: row.label for row in labelled if (row.classes, row.size) == shape}
        logits, features, labels = bytearray(), bytearray(), []
        for some in _in_groups(list(label_of), 100):
            with self._database.transaction() as connection:
                found = connection.execute(select(audit_outputs).where(audit_outputs.c.id.in_(some))).all()
            for row in sorted(found, key=lambda row: some.index(row.id)):
                logits += row.logits
                features += row.features
                labels.append(label_of[row.id])
        return LabelledOutputs(
            np.frombuffer(logits, "<f4").reshape(len(labels), -1, shape[0]),
            np.frombuffer(features, "<f4").reshape(len(labels), -1) if features else None,
            labels,
        )

    def prune(self) -> None:
        """Delete the oldest images that are past a limit. Age applies to every model, even a retired one."""
        newest_first = _answers.drawn.desc()
        with self._database.transaction() as connection:
            self._delete(connection, _age() >= _days(MAX_DAYS))
            for kind in (_answers.labelled.is_(None), _answers.labelled.is_not(None)):
                images, size = (
                    func.count().over(order_by=newest_first),
                    func.sum(_answers.size).over(order_by=newest_first),
                )
                running = select(_answers.id, images.label("images"), size.label("size")).where(self._is_ours, kind)
                totals = running.subquery()
                excess = select(totals.c.id).where((totals.c.images > MAX_IMAGES) | (totals.c.size > MAX_BYTES))
                self._delete(connection, kind & _answers.id.in_(excess))

    def clear(self) -> int:
        with self._database.transaction() as connection:
            return self._delete(connection, self._is_ours)

    def _delete(self, connection: Connection, condition: ColumnElement[bool]) -> int:
        deleted = 0
        for some in _in_groups(connection.scalars(select(_answers.id).where(condition).order_by(_answers.id)).all()):
            connection.execute(audit_outputs.delete().where(audit_outputs.c.id.in_(some)))
            deleted += connection.execute(audit_answers.delete().where(_answers.id.in_(some))).rowcount
        return deleted

    def _latest(self, columns: Sequence[Any], most: int, *conditions: ColumnElement[bool]) -> Sequence[Row[Any]]:
        query = select(*columns).where(self._is_ours, *conditions).order_by(_answers.drawn.desc()).limit(most)
        with self._database.transaction() as connection:
            return connection.execute(query).all()[::-1]


def _age() -> ColumnElement[Any]:
    """The seconds since an image was drawn, or since it was labelled if it has been."""
    return time.time() - func.coalesce(_answers.labelled, _answers.drawn)


def _days(count: float) -> float:
    return count * 24 * 3600


def _in_groups(items: Sequence[T], size: int = _IDS_AT_ONCE) -> Iterator[Sequence[T]]:
    """Short statements stay within the databases' limits on parameters and on time."""
    return (items[start : start + size] for start in range(0, len(items), size))
