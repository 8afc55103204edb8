"""The two ways to measure novelty: one for layers near the input, and one for the last layer or the logits."""

from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from ..packed import PackedArray
from .distance import Distance, Floats, distance_to_class_means, distance_to_rows

# Early features are compared by ratio, down to this share of a typical feature, and by difference below it.
_LINEAR_RANGE = 0.03
# A feature is taken to vary by at least this ratio, which is well above what bfloat16 or int8 arithmetic adds to it.
_SMALLEST_SPREAD = 0.1


class EarlyLayers(BaseModel):
    """Early activations describe colour, contrast and texture, whatever the class. Near ones are found among rows."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    unit: Annotated[FiniteFloat, Field(gt=0)]
    spread: PackedArray
    distance: Distance

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.spread.shape != self.distance.centre.shape or (self.spread <= 0).any():
            raise ValueError("each early feature needs a positive spread")
        return self

    @classmethod
    def fit(cls, features: Floats) -> Self:
        sizes = np.abs(features).mean(0)
        unit = _LINEAR_RANGE * float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        ratios = np.arcsinh(features / unit)
        spread = np.hypot(ratios.std(0), _SMALLEST_SPREAD)
        return cls(unit=unit, spread=spread, distance=distance_to_rows(ratios / spread))

    @property
    def width(self) -> int:
        return len(self.spread)

    def __call__(self, features: Floats) -> Floats:
        return self.distance(np.arcsinh(features / self.unit) / self.spread)


class LastLayer(BaseModel):
    """The last activations gather by class. This follows Mahalanobis++ (Müller and Hein, 2025)."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    distance: Distance

    @classmethod
    def fit(cls, features: Floats, classes: NDArray[np.integer[Any]]) -> Self:
        return cls(distance=distance_to_class_means(_direction_and_length(features), classes))

    @property
    def width(self) -> int:
        return len(self.distance.centre) - 1

    def __call__(self, features: Floats) -> Floats:
        return self.distance(_direction_and_length(features))


def _direction_and_length(features: Floats) -> Floats:
    """Each row at unit length, then its length, scaled to count about as much as one of the other columns.

    The direction says most, except among two logits, where it only names the winner.
    """
    length = np.sqrt(np.vecdot(features, features))[:, None] + 1e-12
    return np.concatenate([features / length, np.arcsinh(length) * features.shape[1] ** -0.5], 1)
