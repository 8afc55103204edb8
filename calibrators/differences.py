"""Measure how two sets of rows differ, and whether a difference is more than chance and large enough to matter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, ndtri

from .profile import Profile

CLASS_MIX = "class mix"

# Differences up to these sizes do a calibration no harm worth refusing it for, however surely they are measured.
_SCORE_TOLERANCE = 0.1  # The share of rows that would have to cross some value of the score.
_CLASS_MIX_TOLERANCE = 0.12  # About what losing a fifth of the classes gives.
_SHARE_TOLERANCE = 0.14  # Cohen's h: an accuracy of 70% against 76%, or of 94% against 97%.


@dataclass(frozen=True)
class Difference:
    description: str
    size: float
    noise: float
    """The size that two samples of the same images exceed only with the chance that the caller chose."""
    tolerance: float

    @property
    def is_real(self) -> bool:
        return self.size > self.noise

    @property
    def matters(self) -> bool:
        return self.size > max(self.noise, self.tolerance)


def differences(rows: Profile, reference: Profile, chance: float) -> dict[str, Difference]:
    """Compare the class mix and every score that both profiles have. Accuracy is left to `share_difference`."""
    variance = 1 / rows.distinct_rows + 1 / reference.distinct_rows
    found = {}
    if len(rows.class_counts) == len(reference.class_counts) > 0:
        found[CLASS_MIX] = _class_mix_difference(rows.class_counts, reference.class_counts, variance, chance)
    for name, values in rows.scores.items():
        if name in reference.scores:
            found[name] = _score_difference(name, values, reference.scores[name], variance, chance)
    return found


def share_difference(
    name: str, share: float, reference: float, rows: float, reference_rows: float, chance: float
) -> Difference:
    """Compare two shares, such as accuracies, each measured on so many rows.

    The size is Cohen's h, whose noise does not depend on the share, and which counts a point for more near 100%.
    """
    size = 2 * abs(math.asin(math.sqrt(share)) - math.asin(math.sqrt(reference)))
    noise = -ndtri(chance / 2) * math.sqrt(1 / rows + 1 / reference_rows)
    return Difference(f"{name} is {share:.1%} against {reference:.1%}", size, noise, _SHARE_TOLERANCE)


def excess(values: Sequence[float], reference: Sequence[float]) -> float:
    """How much higher `values` are than `reference`: the one-sided Kolmogorov–Smirnov distance, from 0 to 1."""
    levels = np.concatenate([values, reference])
    below = [np.searchsorted(np.sort(each), levels, "right") / len(each) for each in (values, reference)]
    return float((below[1] - below[0]).max())


def _score_difference(
    name: str, values: Sequence[float], reference: Sequence[float], variance: float, chance: float
) -> Difference:
    higher, lower = excess(values, reference), excess(reference, values)
    size, noise = max(higher, lower), math.sqrt(variance * math.log(2 / chance) / 2)
    description = f"the {name} is {'higher' if higher > lower else 'lower'} in at least {size:.0%} of them"
    return Difference(description, size, noise, _SCORE_TOLERANCE)


def _class_mix_difference(
    counts: Sequence[int], reference: Sequence[int], variance: float, chance: float
) -> Difference:
    """The Morisita–Horn distance, from 0 to 1. It is not inflated when there are more classes than rows."""
    p, q = (np.divide(each, max(sum(each), 1)) for each in (counts, reference))
    pooled = np.add(counts, reference) / max(sum(counts) + sum(reference), 1)
    squares, cubes = (pooled**2).sum(), (pooled**3).sum()
    # By chance alone, Σ(p − q)² is close to a scaled χ² variable with this mean and spread.
    mean, spread = variance * (1 - squares), variance**2 * (squares - 2 * cubes + squares**2)
    description = "the mix of predicted classes is different"
    if min(mean, spread) <= 0:  # Every row on both sides is of one class.
        return Difference(description, 0, 0, _CLASS_MIX_TOLERANCE)
    by_chance = spread / mean * chdtri(mean**2 / spread, chance)
    scale = max(p @ p + q @ q - mean, squares)
    size = ((p - q) @ (p - q) - mean) / scale
    return Difference(description, float(size), float((by_chance - mean) / scale), _CLASS_MIX_TOLERANCE)
