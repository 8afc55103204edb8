"""The one reference to the active calibration, kept in step with the store."""

import logging
import threading

from ...calibrators import DataError
from ..errors import ConflictError, StoreError, UnknownVersionError
from ..served_model import ServedModel
from .compatibility import check_calibration
from .store import Store
from .versions import NO_VERSION, Version

log = logging.getLogger(__name__)


class ActiveVersion:
    """Read `version` once for each use: it is replaced whole, and never changed."""

    def __init__(self, store: Store, model: ServedModel | None) -> None:
        self.store = store
        self.version = NO_VERSION
        self.number_in_store: int | None = None
        self.store_is_up = True
        self._model = model
        self._lock = threading.Lock()
        self._load()

    @property
    def is_usable(self) -> bool:
        """False while the store's active version cannot be served, and an earlier one or none serves in its place."""
        return self.version.number == self.number_in_store

    def refresh(self) -> None:
        """Pick up what any replica has activated. While the store is away, the version in hand goes on serving."""
        try:
            self._load()
        except StoreError as error:
            if self.store_is_up:
                log.error("%s", error)
            self.store_is_up = False
        else:
            if not self.store_is_up:
                log.info("the calibration store is back")
            self.store_is_up = True

    def read(self, number: int | None) -> Version:
        """A stored version that this model can serve. Any other raises `ConflictError`."""
        version = self.store.get(number)
        if version is not NO_VERSION:
            try:
                check_calibration(version.calibration, self._model)
            except DataError as error:
                raise ConflictError(f"version {number} does not suit this model: {error}") from None
        return version

    def describe(self) -> str:
        version, address = self.version, self.store.database.address
        if version is NO_VERSION:
            return f"Using no calibration, since {f'none is active in {address}' if address else 'no store has one'}."
        origin = f"from the store {address}" if address else f"{version.reason}, and no store"
        return f"Using calibration version {version.number} ({version.calibration.method}), {origin}."

    def _load(self) -> None:
        with self._lock:  # Without it, a slow reader could put an older version back over a newer one.
            if (number := self.store.active_number()) == self.number_in_store:
                return
            try:
                self.version = self.read(number)
                log.info("the active calibration is now %s", f"version {number}" if number else "none")
            except (ConflictError, UnknownVersionError) as error:
                log.error("not using the store's active version: %s", error)
            self.number_in_store = number
