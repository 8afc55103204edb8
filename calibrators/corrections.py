"""Corrections that follow the map. Each takes an approach's log-probabilities [N, C] and returns better ones."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from .backend import A, like, log_softmax, namespace, row_max
from .packed import PackedArray

# Below this a class is ruled out, and how far below says nothing more. A few such values would dominate a fit.
LOG_PROBABILITY_FLOOR = -50.0
# The factor for an image stays between 1/7.4 and 7.4.
MAX_LOG_FACTOR = 2.0


@dataclass(frozen=True, eq=False)
class ImageTemperature:
    """A temperature for each image: a positive factor on its log-probabilities, so the classes keep their order.

    The log of the factor is a piecewise linear function of the top class's log-odds, and is level beyond the knots.
    Further inputs, such as the spread of the logits, would lower the NLL slightly. But they reorder the images by
    entropy, which then finds foreign images less well.
    """

    knots: PackedArray
    slopes: PackedArray
    """One for each pair of neighbouring knots."""
    bias: Annotated[float, Field(allow_inf_nan=False)]
    kind: Literal["image_temperature"] = "image_temperature"

    def __post_init__(self) -> None:
        _check_array(self.slopes, self.slopes.size)
        _check_array(self.knots, self.slopes.size + 1)

    @property
    def parameter_count(self) -> int:
        return len(self.slopes) + 1

    def __call__(self, logs: A) -> A:
        xp = namespace(logs)
        log_factor = xp.linalg.vecdot(pieces(top_log_odds(logs), self.knots), like(logs, self.slopes)) + self.bias
        scaled: A = logs * xp.exp(log_factor.clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR))[:, None]
        return log_softmax(scaled)


@dataclass(frozen=True, eq=False)
class ClassTerms:
    """Per-class terms: x + scale⊙x + x·mixing + bias, for log-probabilities x. They can change the predicted class."""

    scale: PackedArray
    bias: PackedArray
    mixing: PackedArray | None = None
    """[C, C] with a zero diagonal, or None where there are too many classes to learn one."""
    kind: Literal["class_terms"] = "class_terms"

    def __post_init__(self) -> None:
        _check_array(self.scale, self.classes)
        _check_array(self.bias, self.classes)
        if self.mixing is not None:
            _check_array(self.mixing, self.classes, self.classes)

    @property
    def classes(self) -> int:
        return self.bias.size

    @property
    def parameter_count(self) -> int:
        return 2 * self.classes + (0 if self.mixing is None else self.classes * (self.classes - 1))

    def __call__(self, logs: A) -> A:
        x = logs.clip(min=LOG_PROBABILITY_FLOOR)
        corrected: A = x * like(x, self.scale)
        corrected += logs
        corrected += like(x, self.bias)
        if self.mixing is not None:
            corrected += x @ like(x, self.mixing)
        return log_softmax(corrected)


Correction: TypeAlias = Annotated[ImageTemperature | ClassTerms, Field(discriminator="kind")]


def top_log_odds(logs: A) -> A:
    """[N, 1]. It levels off near 20, before rounding in the top class's log-probability could decide it."""
    xp, top = namespace(logs), row_max(logs)
    odds: A = top - xp.log(1e-9 - xp.expm1(top))
    return odds


def pieces(values: A, knots: NDArray[Any]) -> A:
    """Values [N, 1] clipped to each interval between the knots. A weighted sum of these is piecewise linear."""
    xp, bounds = namespace(values), like(values, knots)
    clipped: A = xp.minimum(xp.maximum(values, bounds[:-1]), bounds[1:])
    return clipped


def _check_array(array: NDArray[Any], *shape: int) -> None:
    """Products of float32 values cannot overflow float64, so a damaged file cannot cause a NaN."""
    if array.shape != shape or array.dtype != np.float32:
        raise ValueError(f"a correction needs a float32 array of shape {list(shape)}")
