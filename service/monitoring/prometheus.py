"""What Prometheus sees. Every label comes from a fixed set, and the registry belongs to one app."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...calibrators import Approach
from ..calibration.active_version import NO_VERSION, Active
from ..calibration.reports import parameters
from ..inference.answer import Answer
from ..inference.batcher import BatchReport

Stage: TypeAlias = Literal["read", "decode", "queue", "compute"]
RefitOutcome: TypeAlias = Literal["activated", "stored", "refused", "failed"]

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SHARES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)


class Telemetry:
    def __init__(self, active: Active, classes: int | None, ood_percentile: float) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._active = active
        self.registry = registry = CollectorRegistry()
        registry.register(_CalibrationCollector(active))
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, labels: list[str], buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"calibserve_{name}", meaning, labels, buckets=buckets, registry=registry)

        def by_approach(name: str, meaning: str, buckets: tuple[float, ...]) -> dict[Approach, Histogram]:
            family = histogram(name, meaning, ["approach"], buckets)
            return {approach: family.labels(int(approach)) for approach in Approach}

        def counters(name: str, meaning: str, label: str, values: tuple[object, ...]) -> dict[object, Counter]:
            family = Counter(f"calibserve_{name}", meaning, [label], registry=registry)
            return {value: family.labels(value) for value in values}

        # Entropy cannot exceed log C. With no model C is unknown, so the buckets reach to ImageNet's.
        nats = tuple(math.ceil(1000 * share * math.log(classes or 1000)) / 1000 for share in _SHARES)
        self._scores = {
            "entropy": by_approach("entropy_nats", "Entropy of the recalibrated probabilities.", nats),
            "variation_ratio": by_approach("variation_ratio", "One minus the largest probability.", _SHARES),
            "mutual_information": by_approach(
                "mutual_information_nats", "How much the passes disagree.", tuple(round(each / 4, 4) for each in nats)
            ),
        }
        self._percentile = by_approach(
            "entropy_percentile", "Share of validation rows with a lower entropy; uniform without drift.", _SHARES
        )
        self._predictions = counters("predictions", "Images or rows answered.", "approach", tuple(Approach))
        self._flags = counters("ood_flags", "Predictions flagged as out of distribution.", "approach", tuple(Approach))
        self._refits = counters("refits", "Refits and uploaded calibrations.", "outcome", get_args(RefitOutcome))
        self._requests = Counter("calibserve_requests", "HTTP requests.", ["route", "status"], registry=registry)
        for status in (200, 500, 503):  # A series that is born at 1 shows no increase.
            self._requests.labels("/v1/predict", status)
        self._latency = histogram("request_duration_seconds", "Time to answer a request.", ["route"], _SECONDS)
        stages = histogram("stage_duration_seconds", "Time in a stage of a prediction.", ["stage"], _SECONDS)
        self._stages = {stage: stages.labels(stage) for stage in get_args(Stage)}
        self._batch = histogram("batch_size_images", "Images in a batch.", [], tuple(2**each for each in range(9)))
        self._depth = Gauge("calibserve_queue_depth_images", "Images waiting for the model.", registry=registry)
        threshold = Gauge("calibserve_ood_threshold", "Entropy percentile above which we flag.", registry=registry)
        threshold.set(ood_percentile)

    def watch_queue(self, depth: Callable[[], float]) -> None:
        self._depth.set_function(depth)

    def answered(self, answer: Answer) -> None:
        version, approach = answer.choice
        self._predictions[approach].inc(len(answer.probabilities))
        if version is NO_VERSION and self._active.version is not NO_VERSION:
            return  # Asked for without calibration: its scores are on another scale than the rest.
        for name, values in answer.scores.items():
            for value in values.tolist():
                self._scores[name][approach].observe(value)
        if answer.flagged is not None:
            self._flags[approach].inc(int(answer.flagged.sum()))
            for value in answer.percentiles["entropy"].tolist():
                self._percentile[approach].observe(value)

    def batch(self, report: BatchReport) -> None:
        self._batch.observe(report.size)
        self.stage("compute", report.seconds)
        for wait in report.waits:
            self.stage("queue", wait)

    def stage(self, stage: Stage, seconds: float) -> None:
        self._stages[stage].observe(seconds)

    def request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)

    def refit(self, outcome: RefitOutcome) -> None:
        self._refits[outcome].inc()


class _CalibrationCollector(Collector):
    """Reads the active version at each scrape, so no series outlives the version that it described."""

    def __init__(self, active: Active) -> None:
        self._active = active

    def collect(self) -> Iterator[Metric]:
        version = self._active.version
        yield GaugeMetricFamily(
            "calibserve_store_up", "Whether the calibration store answers.", self._active.store_is_up
        )
        yield GaugeMetricFamily(
            "calibserve_calibration_version", "The active version; 0 for none.", version.number or 0
        )
        if version.created is None:
            return
        age = time.time() - version.created.timestamp()
        yield GaugeMetricFamily("calibserve_calibration_age_seconds", "Time since the active version was stored.", age)
        values = GaugeMetricFamily(
            "calibserve_calibration_parameter", "The active maps' parameters.", labels=["approach", "method", "name"]
        )
        for approach, map_ in version.calibration.maps.items():
            described = parameters(map_)
            slopes = {f"slope_{index}": slope for index, slope in enumerate(described.get("slopes", ()))}
            for name, value in ({name: described[name] for name in "tabc" if name in described} | slopes).items():
                values.add_metric([str(approach), version.calibration.method, name], value)
        yield values
        ece = GaugeMetricFamily("calibserve_calibration_held_out_ece", "ECE on held-out rows.", labels=["approach"])
        for approach, held_out in version.calibration.held_out.items():
            ece.add_metric([str(approach)], held_out.after.ece)
        yield ece
