"""The counters and histograms that Prometheus scrapes. Every label comes from a fixed set."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, get_args

from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from ...calibrators import Approach, Prediction

Stage: TypeAlias = Literal["read", "decode", "queue", "compute"]
RefitOutcome: TypeAlias = Literal["activated", "stored", "refused", "failed"]
DrawOutcome: TypeAlias = Literal["drawn", "skipped"]

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SHARES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)


class Prometheus:
    """Each server has a registry of its own."""

    def __init__(self, classes: int | None, ood_percentile: float) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, labels: list[str], buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"calibserve_{name}", meaning, labels, buckets=buckets, registry=registry)

        def by_approach(name: str, meaning: str, buckets: tuple[float, ...]) -> dict[Approach, Histogram]:
            family = histogram(name, meaning, ["approach"], buckets)
            return {approach: family.labels(int(approach)) for approach in Approach}

        def counters(name: str, meaning: str, label: str, values: tuple[object, ...]) -> dict[object, Counter]:
            family = Counter(f"calibserve_{name}", meaning, [label], registry=registry)
            return {value: family.labels(value) for value in values}

        # Entropy cannot exceed log C. With no model C is unknown, so the buckets reach as far as ImageNet needs.
        nats = tuple(math.ceil(1000 * share * math.log(classes or 1000)) / 1000 for share in _SHARES)
        self._scores = {
            "entropy": by_approach("entropy_nats", "Entropy of the recalibrated probabilities.", nats),
            "variation_ratio": by_approach("variation_ratio", "One minus the largest probability.", _SHARES),
            "mutual_information": by_approach(
                "mutual_information_nats", "How much the passes disagree.", tuple(round(each / 4, 4) for each in nats)
            ),
            "entropy_percentile": by_approach(
                "entropy_percentile", "Share of validation images with a lower entropy.", _SHARES
            ),
            "novelty_percentile": by_approach(
                "novelty_percentile", "Share of validation images with a lower novelty.", _SHARES
            ),
        }
        self._predictions = counters("predictions", "Images or rows answered.", "approach", tuple(Approach))
        self._flags = counters("ood_flags", "Predictions flagged as out of distribution.", "approach", tuple(Approach))
        self._decisions = counters("decisions", "Images accepted or sent to review.", "decision", ("accept", "review"))
        self._set_size = histogram("prediction_set_size", "Classes in a set.", [], (1, 2, 3, 5, 10, 20, 50, 100))
        self._draws = counters("audit_draws", "Images drawn for audit, or skipped.", "outcome", get_args(DrawOutcome))
        self._refits = counters("refits", "Refits and uploaded calibrations.", "outcome", get_args(RefitOutcome))
        self._requests = Counter("calibserve_requests", "HTTP requests.", ["route", "status"], registry=registry)
        for status in (200, 500, 503):  # Prometheus sees no increase in a series whose first value is 1.
            self._requests.labels("/v1/predict", status)
        self._latency = histogram("request_duration_seconds", "Time to answer a request.", ["route"], _SECONDS)
        stages = histogram("stage_duration_seconds", "Time in a stage of a prediction.", ["stage"], _SECONDS)
        self._stages = {stage: stages.labels(stage) for stage in get_args(Stage)}
        self._batch = histogram("batch_size_images", "Images in a batch.", [], tuple(2**each for each in range(9)))
        self._depth = Gauge("calibserve_queue_depth_images", "Images waiting for the model.", registry=registry)
        threshold = Gauge("calibserve_ood_threshold", "Novelty percentile above which we flag.", registry=registry)
        threshold.set(ood_percentile)

    def watch_queue(self, depth: Callable[[], float]) -> None:
        self._depth.set_function(depth)

    def answered(self, approach: Approach, images: int) -> None:
        self._predictions[approach].inc(images)

    def scored(self, approach: Approach, prediction: Prediction[NDArray[Any]]) -> None:
        for name, histograms in self._scores.items():
            if (values := getattr(prediction, name)) is not None:
                for value in values.tolist():
                    histograms[approach].observe(value)
        if prediction.flagged is not None:
            self._flags[approach].inc(prediction.flagged.tolist().count(True))
        if prediction.accepted is not None:
            for is_accepted in prediction.accepted.tolist():
                self._decisions["accept" if is_accepted else "review"].inc()
        if prediction.prediction_set is not None:
            for size in prediction.prediction_set.sum(1).tolist():
                self._set_size.observe(size)

    def batch(self, images: int, seconds: float, waits: Sequence[float]) -> None:
        """`waits` has the time in the queue of each request that began in this batch."""
        self._batch.observe(images)
        self.stage("compute", seconds)
        for wait in waits:
            self.stage("queue", wait)

    def stage(self, stage: Stage, seconds: float) -> None:
        self._stages[stage].observe(seconds)

    def request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)

    def refit(self, outcome: RefitOutcome) -> None:
        self._refits[outcome].inc()

    def audit_draw(self, outcome: DrawOutcome) -> None:
        self._draws[outcome].inc()
