"""The gauges that describe the present state. They are read at each scrape, so no series outlives what it described."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..audit.figures import FIGURES, AuditFigures
from ..audit.labels import AuditLabels
from ..calibration.active_version import ActiveVersion
from ..calibration.reports import parameters
from ..calibration.versions import Version
from .drift import DriftMonitor


@dataclass(frozen=True, eq=False)
class StateGauges(Collector):
    active: ActiveVersion
    drift: DriftMonitor
    audit: AuditLabels

    def collect(self) -> Iterator[Metric]:
        version = self.active.version
        drift, audit = self.drift.status(version), self.audit.figures
        for name, meaning, value in (
            ("store_up", "Whether the calibration store answers.", self.active.store_is_up),
            ("active_version_usable", "Whether the store's active version can be served.", self.active.is_usable),
            ("calibration_version", "The version being served; 0 for none.", version.number or 0),
            ("drift_foreign", "Whether recent images are unlike the validation set.", drift.foreign),
            ("drift_shifted", "Whether recent images have another class mix or difficulty.", drift.shifted),
            ("drift_images", "The distinct recent images that drift is judged on.", drift.images),
            ("audit_labelled", "The recent audit labels that the figures rest on.", audit.labelled),
            ("audit_guarantee_broken", "Whether labels show a guarantee to be broken.", audit.guarantee_broken),
            ("audit_biased", "Whether the labelled images are a biased part of those drawn.", audit.biased),
        ):
            yield GaugeMetricFamily(f"calibserve_{name}", meaning, value)
        yield _audit_figures(audit)
        yield from _calibration(version)


def _audit_figures(audit: AuditFigures) -> Metric:
    family = GaugeMetricFamily("calibserve_audit_figure", "Live figures with 95% intervals.", labels=["name", "bound"])
    for name in FIGURES:
        if (estimate := getattr(audit, name)) is not None:
            lower, upper = getattr(audit, f"{name}_interval")
            for bound, value in {"estimate": estimate, "lower": lower, "upper": upper}.items():
                family.add_metric([name, bound], value)
    return family


def _calibration(version: Version) -> Iterator[Metric]:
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
