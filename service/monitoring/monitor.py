"""What a server notes about every answer: the metrics, drift, and the draw for audit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...calibrators import Prediction
from ..audit.drawing import Drawer
from ..calibration.active_version import ActiveVersion
from ..calibration.versions import NO_VERSION
from ..inference.options import ResolvedOptions
from .drift import DriftMonitor
from .prometheus import Prometheus


@dataclass(frozen=True)
class Monitor:
    active: ActiveVersion
    prometheus: Prometheus
    drift: DriftMonitor
    drawer: Drawer

    def observe(
        self,
        options: ResolvedOptions,
        logits: NDArray[np.float32],
        features: NDArray[np.float32] | None,
        prediction: Prediction[NDArray[Any]],
    ) -> list[str | None]:
        """Record some answers, and return each one's audit id."""
        self.prometheus.answered(options.approach, len(logits))
        # Scores that were asked for without calibration are on another scale than the rest.
        if options.version is not NO_VERSION or self.active.version is NO_VERSION:
            self.prometheus.scored(options.approach, prediction)
            self.drift.observe(options.version, options.approach, logits, prediction)
        return self.drawer.draw(options, logits, features, prediction)
