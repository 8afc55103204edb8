"""A few numbers that stand for many: evenly spaced picks, and a mean with its standard error."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def evenly_spaced(values: NDArray[Any], most: int) -> NDArray[Any]:
    """At most so many of the values, from the middles of equal runs. Of sorted values, these are quantiles."""
    return values.take(middles(len(values), min(most, len(values))), 0)


def middles(length: int, runs: int) -> NDArray[np.int_]:
    """The positions at the middles of equal runs. They repeat if there are more runs than positions."""
    return ((np.arange(runs) + 0.5) * length / runs).astype(int)


def mean_and_error(values: Tensor) -> tuple[float, float]:
    return values.mean().item(), values.std().item() / math.sqrt(len(values))
