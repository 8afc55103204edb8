"""The one reference to the active calibration, kept in step with the store."""

import logging
import threading

from ...calibrators import DataError
from ...calibrators.calibration import UNCALIBRATED
from ..errors import StoreError
from .store import Store, Version

NO_VERSION = Version(None, UNCALIBRATED)

_POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class Active:
    """Read `version` once and use that: it is replaced whole, never changed."""

    def __init__(self, store: Store) -> None:
        self.version = NO_VERSION
        self.store_is_up = True
        self._store = store
        self._lock = threading.Lock()
        self._load()

    def refresh(self) -> None:
        """While the store is away, the version in hand goes on serving."""
        try:
            self._load()
        except (StoreError, DataError) as error:
            if self.store_is_up:
                log.error("%s", error)
            self.store_is_up = False
        else:
            if not self.store_is_up:
                log.info("the calibration store is back")
            self.store_is_up = True

    def follow(self, stop: threading.Event) -> None:
        """Pick up what other replicas activate."""
        while not stop.wait(_POLL_SECONDS):
            self.refresh()

    def _load(self) -> None:
        with self._lock:  # Or a slow reader could put an older version back over a newer one.
            number = self._store.active_number()
            if number is not None and number != self.version.number:
                self.version = self._store.get(number)
                log.info("calibration version %d is active", number)
