"""The one place where a server's parts are made and joined."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from ..models.hardware import choose_device, usable_threads
from .audit.drawing import Drawer
from .audit.labels import AuditLabels
from .audit.sample import AuditSample
from .calibration.active_version import ActiveVersion
from .calibration.refit import Refitter
from .calibration.startup import open_store
from .errors import StoreError
from .inference.predictor import Predictor
from .inference.scheduler import Scheduler
from .monitoring.drift import DriftMonitor
from .monitoring.gauges import StateGauges
from .monitoring.monitor import Monitor
from .monitoring.prometheus import Prometheus
from .served_model import NO_MODEL, ServedModel, leave_cores_to_the_model, load_sampler
from .settings import Settings

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        leave_cores_to_the_model()
        self.settings = settings
        self.admin_token = settings.read_admin_token()
        self.threads = settings.threads or usable_threads()
        self.model = model = None if settings.model == NO_MODEL else ServedModel(load_sampler(settings))
        self.store = open_store(settings.store, settings, model)
        self.active = ActiveVersion(self.store, model)

        self.prometheus = Prometheus(len(model.labels) if model else None, settings.ood_percentile)
        self.drift = DriftMonitor()
        self._sample = AuditSample(self.store.database, self.store.scope)
        self._drawer = Drawer(settings.audit_share, self._sample, self.active, self.prometheus)
        self.audit = AuditLabels(self._sample, self._drawer, model)
        self.prometheus.registry.register(StateGauges(self.active, self.drift, self.audit))

        monitor = Monitor(self.active, self.prometheus, self.drift, self._drawer)
        self.predictor = Predictor(model, settings, self.active, monitor)
        self.scheduler = Scheduler(self.predictor, settings, self.threads, self.prometheus)
        self.refitter = Refitter(model, self.active, self.drift, choose_device(settings.device))

        self.is_draining = self.is_refitting = False
        self.last_refit_error: str | None = None
        self._stopped = threading.Event()
        self._workers: list[threading.Thread] = []

    @property
    def is_live(self) -> bool:
        return all(worker.is_alive() for worker in self._workers)

    def start(self) -> None:
        loops: list[Callable[[], None]] = [
            *self.scheduler.workers,
            partial(self._repeat, 0.5, self.active.refresh),
            partial(self._repeat, 0.5, self._drawer.write),
            partial(self._repeat, 2, lambda: self.audit.measure(self.active.version.number)),
            partial(self._repeat, 60, self._sample.prune),
        ]
        self._workers = [threading.Thread(target=loop, daemon=True) for loop in loops]
        for worker in self._workers:
            worker.start()

    def stop(self) -> None:
        self._stopped.set()
        self.scheduler.stop()
        try:
            self._drawer.write()
        except StoreError as error:
            log.error("the last audit ids are lost, since %s", error)
        self.store.database.close()

    def _repeat(self, seconds: float, chore: Callable[[], object]) -> None:
        """A chore that fails is tried again at its next turn, since predictions can go on without it."""
        while True:
            try:
                chore()
            except StoreError:
                pass  # The active version's refresh reports the outage, once.
            except Exception:
                log.exception("a background chore failed")
            if self._stopped.wait(seconds):
                return
