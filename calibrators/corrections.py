"""Corrections that follow the map. Each takes an approach's log-probabilities [N, C] and returns better ones."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from .backend import A, largest, like, log_softmax, namespace
from .packed import PackedArray

# Below this a class is ruled out, and how far below says nothing more. A few such values would dominate a fit.
LOG_PROBABILITY_FLOOR = -50.0
# The factor for an image stays between 1/7.4 and 7.4.
MAX_LOG_FACTOR = 2.0
# How many of the traits repeat the log-odds. Each copy is clipped to its own range, and so is one piece of a curve.
ODDS_PIECES = 6
TRAITS = 6 + ODDS_PIECES


@dataclass(frozen=True, eq=False)
class ImageTemperature:
    """A temperature for each image: its log-probabilities are multiplied by exp(weights · clipped traits + bias).

    The factor is positive, so the classes keep their order.
    """

    low: PackedArray
    high: PackedArray
    weights: PackedArray
    bias: Annotated[float, Field(allow_inf_nan=False)]
    kind: Literal["image_temperature"] = "image_temperature"

    def __post_init__(self) -> None:
        _check_arrays([self.low, self.high, self.weights], (TRAITS,))

    @property
    def parameter_count(self) -> int:
        return TRAITS + 1

    def __call__(self, logs: A) -> A:
        xp = namespace(logs)
        clipped = xp.minimum(xp.maximum(traits(logs), like(logs, self.low)), like(logs, self.high))
        log_factor = xp.linalg.vecdot(clipped, like(logs, self.weights)) + self.bias
        factor: A = xp.exp(log_factor.clip(-MAX_LOG_FACTOR, MAX_LOG_FACTOR))
        scaled: A = logs * factor[:, None]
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
        _check_arrays([self.scale, self.bias], (self.classes,))
        if self.mixing is not None:
            _check_arrays([self.mixing], (self.classes, self.classes))

    @property
    def classes(self) -> int:
        return self.bias.size

    @property
    def parameter_count(self) -> int:
        return 2 * self.classes + (0 if self.mixing is None else self.classes * (self.classes - 1))

    def __call__(self, logs: A) -> A:
        x = logs.clip(min=LOG_PROBABILITY_FLOOR)
        corrected: A = logs + x * like(x, self.scale) + like(x, self.bias)
        if self.mixing is not None:
            corrected += x @ like(x, self.mixing)
        return log_softmax(corrected)


Correction: TypeAlias = Annotated[ImageTemperature | ClassTerms, Field(discriminator="kind")]


def traits(logs: A) -> A:
    """What an image's temperature depends on: [N, TRAITS] values that describe the shape of its log-probabilities."""
    xp, classes = namespace(logs), logs.shape[1]
    x = logs.clip(min=LOG_PROBABILITY_FLOOR)
    best = largest(x, min(5, classes))
    top, mean = best[:, 0], x.sum(-1) / classes
    centred = x - mean[:, None]
    variance, nats = xp.linalg.vecdot(centred, centred) / classes, -xp.linalg.vecdot(xp.exp(x), x)
    sizes = xp.log(xp.stack([variance, top - best[:, 1], top - best[:, -1], nats]) + 1e-3)
    odds: Any = top - xp.log(1e-9 - xp.expm1(top))
    stacked: A = xp.concat([sizes, xp.stack([nats, top - mean, *[odds] * ODDS_PIECES])])
    return stacked.T


def _check_arrays(arrays: list[NDArray[Any]], shape: tuple[int, ...]) -> None:
    """Products of float32 values cannot overflow float64, so a damaged file cannot cause a NaN."""
    if any(array.shape != shape or array.dtype != np.float32 for array in arrays):
        raise ValueError(f"a correction needs float32 arrays of shape {list(shape)}")
