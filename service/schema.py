"""The store's tables. Every row belongs to a scope, which names the model that it is for.

A table never changes once it is released; a later release adds tables beside it. So nothing needs migrating, and
replicas of two releases can share one store during a rolling upgrade.
"""

from sqlalchemy import Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text, select

from .database import Database
from .errors import StoreError

_FORMAT = 1
"""The oldest format that a release must know to use this store safely."""

_metadata = MetaData()
meta = Table("calibserve_meta", _metadata, Column("format", Integer, nullable=False))

versions = Table(
    "calibserve_versions",
    _metadata,
    Column("scope", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),  # Number 0 stands for no calibration.
    Column("created", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("method", Text, nullable=False),
    Column("rows", Integer, nullable=False),
    Column("passes", Integer, nullable=False),
    Column("calibration", Text, nullable=False),  # As much of the calibration as format 1 can say.
)
whole_versions = Table(
    "calibserve_whole_versions",
    _metadata,
    Column("scope", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("dropout_digest", Text),
    Column("calibration", Text, nullable=False),
)
activations = Table(
    "calibserve_activations",
    _metadata,
    Column("id", Integer, primary_key=True),
    Column("scope", Text, nullable=False, index=True),
    Column("version", Integer, nullable=False),
    Column("time", Text, nullable=False),
    Column("cause", Text, nullable=False),
    Column("returns_to", Integer),  # The activation that a rollback from this one restores.
)

audit_answers = Table(
    "calibserve_audit_answers",
    _metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("drawn", Double, nullable=False),  # Times are seconds since 1970.
    Column("version", Integer, nullable=False),
    Column("classes", Integer, nullable=False),
    Column("predicted", Integer, nullable=False),
    Column("confidence", Double, nullable=False),
    Column("flagged", Boolean),
    Column("accepted", Boolean),
    Column("prediction_set", LargeBinary),  # One bit for each class.
    Column("max_error", Double, nullable=False),
    Column("coverage", Double, nullable=False),
    Column("size", Integer, nullable=False),  # The bytes of this image's row in the next table.
    Column("label", Integer),
    Column("labelled", Double),
    Index("calibserve_audit_by_drawn", "scope", "drawn"),
    Index("calibserve_audit_by_labelled", "scope", "labelled"),
)
audit_outputs = Table(
    "calibserve_audit_outputs",
    _metadata,
    Column("id", Text, primary_key=True),
    Column("logits", LargeBinary, nullable=False),  # Little-endian float32, like the features.
    Column("features", LargeBinary, nullable=False),
)


def create_tables(database: Database) -> None:
    with database.transaction(exclusive=True) as connection:
        meta.create(connection, checkfirst=True)
        if (found := connection.scalar(select(meta.c.format))) is None:
            connection.execute(meta.insert().values(format=_FORMAT))
        check_format(found or _FORMAT)
        _metadata.create_all(connection)


def check_format(found: int | None) -> None:
    if found != _FORMAT:
        raise StoreError(f"the store has format {found}, which this release does not know; upgrade calibserve")
