"""The statistical tests on audit labels: whether a promised rate is broken, and whether the labels are biased."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import beta, hypergeom

# Evidence is a log-likelihood ratio, in nats. It is never allowed below the floor, so a long sound record cannot hide
# a later change. Climbing from the floor to 0 by chance takes millions of labels on average.
_FLOOR = -12.5
# A new version has no sound record, so the test of its error starts here. At exactly the promised rate, the chance of
# ever reaching 0 from here is about 3.5%. An alarm also clears once the evidence has fallen back to this level.
_HEAD_START = -2.9
# Nor is evidence allowed above the ceiling, so that an alarm clears soon after the traffic recovers.
_CEILING = 5.0
# The tests look for the odds of failure growing by these factors. The first turns 5% into 15%, and the second into 8%.
_SHARP_RISE, _SLOW_RISE = 3.35, 1.6

_BIAS_CHANCE = 1e-6
_BIAS_THAT_MATTERS = 0.05


class Finding(NamedTuple):
    is_broken: bool
    changed_at: int
    """The index at which the rate most likely last broke or recovered; 0 if it never did."""


def watch_rate(failed: NDArray[np.bool_], allowed: NDArray[np.float64], head_start: bool) -> Finding:
    """Page's CUSUM test that each outcome, in order, failed with no more than its `allowed` probability.

    It can be looked at after every label without its false alarms adding up.
    """
    sharp = _cusum(failed, allowed, _SHARP_RISE, _HEAD_START if head_start else _FLOOR)
    slow = _cusum(failed, allowed, _SLOW_RISE, _FLOOR)
    return Finding(sharp.is_broken or slow.is_broken, max(sharp.changed_at, slow.changed_at))


def _cusum(failed: NDArray[np.bool_], allowed: NDArray[np.float64], rise: float, evidence: float) -> Finding:
    steps = failed * np.log(rise) - np.log1p(allowed * (rise - 1))
    finding = Finding(False, 0)
    extreme, turned_at = evidence, 0  # The lowest evidence while the rate holds, and the highest while it is broken.
    for count, step in enumerate(steps.tolist(), 1):
        evidence = min(max(evidence + step, _FLOOR), _CEILING)
        if evidence >= extreme if finding.is_broken else evidence <= extreme:
            extreme, turned_at = evidence, count
        if evidence <= _HEAD_START if finding.is_broken else evidence >= 0:
            finding = Finding(not finding.is_broken, turned_at)
            extreme, turned_at = evidence, count
    return finding


def is_biased(is_labelled: NDArray[np.bool_], groups: NDArray[np.bool_]) -> bool:
    """Whether any row of `groups` has a share of the labels that a random choice would hardly ever give it."""
    drawn, labelled = len(is_labelled), int(is_labelled.sum())
    members, labelled_members = groups.sum(1), groups[:, is_labelled].sum(1)
    matters = np.abs(labelled_members / labelled - members / drawn) > _BIAS_THAT_MATTERS
    by_chance, found = hypergeom(drawn, members[matters], labelled), labelled_members[matters]
    return bool((np.minimum(by_chance.cdf(found), by_chance.sf(found - 1)) < _BIAS_CHANCE).any())


def share_interval(count: int, total: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a share."""
    lower = beta.ppf(0.025, count, total - count + 1) if count else 0
    upper = beta.ppf(0.975, count + 1, total - count) if count < total else 1
    return float(lower), float(upper)
