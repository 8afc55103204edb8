"""The one place where the parts are made and joined."""

import logging
import threading
from dataclasses import dataclass, field
from functools import partial

import torch

from ..calibrators import Calibration, DataError
from ..calibrators.cores import use_cores
from ..models.hardware import choose_device, usable_threads
from ..models.loading.model import load_model
from ..models.sampling.sampler import Sampler
from .calibration.active_version import Active
from .calibration.compatibility import Subject
from .calibration.refit import Refitter
from .calibration.store import Store
from .errors import SetupError
from .inference.answer import Choice, predict
from .inference.batcher import Batcher
from .inference.pipeline import Pipeline
from .monitoring.prometheus import Telemetry
from .settings import PredictSettings, SamplerSettings, Settings

SHIPPED_CALIBRATION = "calibration.json"

log = logging.getLogger(__name__)


@dataclass
class Service:
    settings: Settings
    admin_token: str | None
    subject: Subject
    sampler: Sampler | None
    batcher: Batcher[Choice] | None
    store: Store
    active: Active
    telemetry: Telemetry
    pipeline: Pipeline
    refitter: Refitter
    threads: int
    draining: bool = False
    _stop: threading.Event = field(default_factory=threading.Event)
    _workers: list[threading.Thread] = field(default_factory=list)

    @property
    def is_live(self) -> bool:
        return all(worker.is_alive() for worker in self._workers)

    @property
    def is_ready(self) -> bool:
        return self.is_live and not self.draining

    def start(self) -> None:
        self._workers.append(threading.Thread(target=self.active.follow, args=(self._stop,), daemon=True))
        if self.batcher:
            self._workers.append(threading.Thread(target=self._run_model, daemon=True))
        for worker in self._workers:
            worker.start()

    def _run_model(self) -> None:
        assert self.sampler
        assert self.batcher
        # ONNX Runtime has threads of its own. That leaves torch the scores, for which waking a core is a loss.
        use_cores(1 if self.sampler.engine_name == "onnxruntime" else self.threads)
        self.batcher.work()

    def stop(self) -> None:
        self._stop.set()
        if self.batcher:
            self.batcher.stop()
        self.store.close()


def build_service(settings: Settings) -> Service:
    token = _admin_token(settings)
    threads = settings.threads or usable_threads()
    torch.set_num_threads(threads)
    sampler = None if settings.model == "none" else build_sampler(settings)
    subject = Subject.of(sampler) if sampler else Subject()
    store = open_store(settings.store, settings, subject, sampler)
    active = Active(store)
    telemetry = Telemetry(active, subject.classes, settings.ood_percentile)
    batcher = model = None
    if sampler:
        batch_size, images_a_second = sampler.measure()
        batcher = Batcher[Choice](
            partial(predict, sampler),
            batch_size=batch_size,
            max_backlog=max(1, round(settings.queue_seconds * images_a_second)),
            is_healthy=sampler.is_healthy,
            report=telemetry.batch,
        )
        telemetry.watch_queue(lambda: batcher.depth)
        predict(sampler, [(sampler.probe, Choice.of(active.version, None))])
        model = sampler.model.preprocessing, batcher
    pipeline = Pipeline(settings, subject, telemetry, model, threads)
    refitter = Refitter(subject, store, active, choose_device(settings.device), threads, settings.max_upload_bytes)
    return Service(settings, token, subject, sampler, batcher, store, active, telemetry, pipeline, refitter, threads)


def build_sampler(settings: SamplerSettings) -> Sampler:
    if settings.model == "none":
        raise SetupError("this command needs a model; --model none is for `serve`")
    return Sampler(load_model(settings.model), settings)


def open_store(url: str, settings: PredictSettings, subject: Subject, sampler: Sampler | None) -> Store:
    """A model's own calibration is its first version, and a `--calibration` file becomes the active one."""
    given = None
    if settings.calibration:
        try:
            subject.check_calibration(given := Calibration.load(settings.calibration))
        except DataError as error:
            raise SetupError(f"cannot use {settings.calibration}: {error}") from None
    store = Store(url, subject.scope)
    if sampler and sampler.model.folder and (path := sampler.model.folder / SHIPPED_CALIBRATION).exists():
        try:
            subject.check_calibration(shipped := Calibration.load(path))
        except DataError as error:
            log.warning("not using the model's %s: %s", SHIPPED_CALIBRATION, error)
        else:
            store.seed(shipped, "shipped with the model")
    if given:
        store.start_with(given, "given at start-up with --calibration")
    return store


def _admin_token(settings: Settings) -> str | None:
    if settings.admin_token and settings.admin_token_file:
        raise SetupError("set only one of CALIBSERVE_ADMIN_TOKEN and CALIBSERVE_ADMIN_TOKEN_FILE")
    if settings.admin_token_file:
        return settings.admin_token_file.read_text(encoding="utf-8-sig").strip() or None
    return settings.admin_token.get_secret_value().strip() or None if settings.admin_token else None
