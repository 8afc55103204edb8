"""Draw answers for audit at random, and hold them in memory until they are written to the store."""

import logging
import random
import secrets
import threading
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...calibrators import Prediction
from ..calibration.active_version import ActiveVersion
from ..errors import StoreError
from ..inference.options import ResolvedOptions
from ..monitoring.prometheus import Prometheus
from .sample import AuditSample, DrawnImage

_MAX_WAITING_BYTES = 64 * 2**20
_BYTES_A_DRAW = 2**10  # What a waiting draw takes besides its outputs.

log = logging.getLogger(__name__)


class Drawer:
    def __init__(self, share: float, sample: AuditSample, active: ActiveVersion, prometheus: Prometheus) -> None:
        self._share, self._sample, self._active, self._prometheus = share, sample, active, prometheus
        self._waiting: list[DrawnImage] = []
        self._waiting_bytes = 0
        self._last_drawn = 0.0
        self._can_write = True
        self._changing, self._writing = threading.Lock(), threading.Lock()

    def draw(
        self,
        options: ResolvedOptions,
        logits: NDArray[np.float32],
        features: NDArray[np.float32] | None,
        prediction: Prediction[NDArray[Any]],
    ) -> list[str | None]:
        """An audit id for each image that is drawn, and None for the others. This never waits for the database."""
        ids: list[str | None] = [None] * len(logits)
        for row in [row for row in range(len(logits)) if random.random() < self._share]:
            outputs = {"logits": _bytes(logits[row]), "features": b"" if features is None else _bytes(features[row])}
            ids[row] = self._keep(_answer(options, prediction, row), outputs)
            self._prometheus.audit_draw("drawn" if ids[row] else "skipped")
        return ids

    def write(self) -> None:
        """Write every draw so far. If that fails, they stay in memory and no more are drawn until it succeeds."""
        with self._writing:
            if not (draws := self._waiting.copy()):
                return
            try:
                self._sample.add(draws)
            except StoreError as error:
                if self._can_write:
                    log.error("not drawing for audit, since %s", error)
                self._can_write = False
                raise
            self._can_write = True
            with self._changing:
                del self._waiting[: len(draws)]
                self._waiting_bytes -= sum(draw.answer["size"] + _BYTES_A_DRAW for draw in draws)

    def _keep(self, answer: dict[str, Any], outputs: dict[str, bytes]) -> str | None:
        audit_id, size = secrets.token_hex(16), sum(map(len, outputs.values()))
        with self._changing:
            has_room = self._waiting_bytes + size <= _MAX_WAITING_BYTES
            if not (has_room and self._can_write and self._active.store_is_up):
                return None
            self._last_drawn = max(time.time(), self._last_drawn + 1e-6)  # The time also gives the draws' order.
            answer |= {"id": audit_id, "size": size, "drawn": self._last_drawn}
            self._waiting.append(DrawnImage(answer, {"id": audit_id, **outputs}))
            self._waiting_bytes += size + _BYTES_A_DRAW
        return audit_id


def _answer(options: ResolvedOptions, prediction: Prediction[NDArray[Any]], row: int) -> dict[str, Any]:
    probabilities, sets = prediction.probabilities[row], prediction.prediction_set
    return {
        "version": options.version.number or 0,
        "classes": len(probabilities),
        "predicted": int(probabilities.argmax()),
        "confidence": float(probabilities.max()),
        "flagged": None if prediction.flagged is None else bool(prediction.flagged[row]),
        "accepted": None if prediction.accepted is None else bool(prediction.accepted[row]),
        "prediction_set": None if sets is None else np.packbits(sets[row], bitorder="little").tobytes(),
        "max_error": options.policy.max_error,
        "coverage": options.policy.coverage,
    }


def _bytes(array: NDArray[np.float32]) -> bytes:
    return np.asarray(array, "<f4").tobytes()
