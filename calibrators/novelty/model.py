"""The novelty part of a calibration: a detector on the logits, and one on the features where there are any."""

from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from ..errors import DataError
from ..validation_set import ValidationSet
from .detector import Detector, Evidence, fit_detector
from .distance import Floats

# Rows are scored a few at a time, so that no temporary holds many more numbers than this.
_CHUNK_NUMBERS = 2**18
_MOST_CHUNK_ROWS = 256


class Novelty(BaseModel):
    """It reads the uncalibrated logits, so it stays right whatever map is fitted beside it or after it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    on_logits: Detector
    on_features: Detector | None = None

    @property
    def kind(self) -> Literal["features", "logits"]:
        return "features" if self.on_features else "logits"

    @property
    def classes(self) -> int:
        return self.on_logits.width

    @property
    def feature_width(self) -> int | None:
        """How many features an image must have, if the detector reads any."""
        return self.on_features.width if self.on_features else None

    @property
    def reference_rows(self) -> int:
        """How many distinct validation rows set the percentiles."""
        return (self.on_features or self.on_logits).reference_rows

    def percentile(self, logits: Floats, features: Floats | None = None, entropy: Floats | None = None) -> Floats:
        """For logits [N, L, C] and features [N, D], the share of validation rows that are more familiar than each row.

        Without features, or without a detector for them, the logits alone decide. A caller that already has the
        entropy [N] of the mean of the uncalibrated softmaxes can pass it, to save computing it again.
        """
        detector = self.on_features
        if detector is None or features is None:
            detector, features = self.on_logits, _centred_means(logits)
        if features.shape != (len(logits), detector.width):
            raise DataError(
                f"the novelty detector needs {detector.width} features for each of the {len(logits)} rows, and these "
                f"have the shape {list(features.shape)}; refit on a file that `calibserve collect` made with this model"
            )
        percentiles = np.empty(len(logits))
        with np.errstate(all="ignore"):
            for rows in _chunks(logits):
                its_entropy = _entropy(logits[rows]) if entropy is None else entropy[rows]
                evidence = Evidence(features[rows].astype(np.float32, copy=False), its_entropy)
                percentiles[rows] = detector.percentile(evidence)
        return percentiles

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Novelty) and self.model_dump() == other.model_dump()

    def __repr_args__(self) -> list[tuple[str, object]]:
        return [("kind", self.kind), ("reference_rows", self.reference_rows)]


class NoveltyFit(NamedTuple):
    """A fit, and each row's percentile under a detector that was fitted without that row."""

    novelty: Novelty
    by_logits: Floats
    by_features: Floats | None


def fit_novelty(data: ValidationSet, previous: Novelty | None = None) -> NoveltyFit:
    """If the data have no features, the feature detector of `previous` is kept, with its own percentiles."""
    logits = data.logits.cpu().numpy()
    evidence = Evidence(_centred_means(logits), np.concatenate([_entropy(logits[rows]) for rows in _chunks(logits)]))
    classes = evidence.features.argmax(1)
    on_logits, by_logits = fit_detector(evidence, 0, classes)
    if data.features is None:
        kept = previous.on_features if previous and previous.classes == data.classes else None
        return NoveltyFit(Novelty(on_logits=on_logits, on_features=kept), by_logits, None)
    evidence = evidence._replace(features=data.features.cpu().numpy())
    on_features, by_features = fit_detector(evidence, data.early_features, classes)
    return NoveltyFit(Novelty(on_logits=on_logits, on_features=on_features), by_logits, by_features)


def _centred_means(logits: Floats) -> Floats:
    """What stands in for features where there are none. It is the same for logits and for their log-probabilities."""
    means: Floats = logits.mean(1, dtype=np.float32)
    means -= means.mean(1, keepdims=True)
    return means


def _entropy(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(2, keepdims=True), dtype=np.float32)
    probabilities = (1 / weights.sum(2)[:, None] @ weights)[:, 0] / logits.shape[1]
    entropy: Floats = -np.vecdot(probabilities, np.log(probabilities + 1e-30))
    return entropy


def _chunks(logits: Floats) -> list[slice]:
    size = min(_MOST_CHUNK_ROWS, max(1, _CHUNK_NUMBERS // (logits.shape[1] * logits.shape[2])))
    return [slice(start, start + size) for start in range(0, len(logits), size)]
