"""Find a model's history in the store, and give it the calibrations that come with the model or the settings."""

import logging

from sqlalchemy import select

from ...calibrators import Calibration, DataError
from ..database import IN_MEMORY, Database
from ..errors import SetupError
from ..schema import check_format, create_tables, meta
from ..served_model import NO_MODEL, ServedModel
from ..settings import PredictSettings
from .compatibility import accept_file
from .store import Store

SHIPPED_CALIBRATION = "calibration.json"

log = logging.getLogger(__name__)


def open_store(url: str, settings: PredictSettings, model: ServedModel | None) -> Store:
    """A model's own calibration becomes its first version, and a `--calibration` file becomes the active one."""
    given = None
    if settings.calibration:
        try:
            given = accept_file(Calibration.load(settings.calibration), model)
        except DataError as error:
            raise SetupError(f"cannot use {settings.calibration}: {error}") from None
    create_tables(database := Database(url))
    store = _history_of(model, settings.name, database)
    folder = model.sampler.model.folder if model else None
    if folder and (folder / SHIPPED_CALIBRATION).exists() and not store.was_ever_active():
        try:
            shipped = accept_file(Calibration.load(folder / SHIPPED_CALIBRATION), model)
        except DataError as error:
            log.warning("not using the model's %s: %s", SHIPPED_CALIBRATION, error)
        else:
            store.seed(shipped, "shipped with the model")
    if given:
        store.start_with(given, "given at start-up with --calibration")
    return store


def read_store(settings: PredictSettings, model: ServedModel | None) -> Store:
    """The history that a server would use. Whatever a server would have to write goes to a store in memory."""
    database = Database(settings.store, read_only=True)
    if not settings.calibration and database.has_table(meta):
        with database.transaction() as connection:
            check_format(connection.scalar(select(meta.c.format)))
        if (store := _history_of(model, settings.name, database)).was_ever_active():
            return store
    return open_store(IN_MEMORY, settings, model)


def _history_of(model: ServedModel | None, name: str | None, database: Database) -> Store:
    """Whatever changes the logits' distribution starts a history of its own, and so does `--name`.

    Another count of passes does not, unless it is to or from a single pass.
    """
    suffix = f"#{name}" if name else ""
    if model is None:
        return Store(database, NO_MODEL + suffix)
    sampler = model.sampler
    scope = f"{sampler.fingerprint}/{'single' if sampler.passes == 1 else 'multi'}"
    # Format 1 did not record the dropout, so the first dropout that is recorded inherits the history from then.
    store = Store(database, scope + suffix)
    if store.first_dropout_digest() in (None, sampler.dropout_digest):
        return store
    return Store(database, f"{scope}/{sampler.dropout_digest}{suffix}")
