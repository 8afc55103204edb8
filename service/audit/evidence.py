"""The statistical tests on audit labels: whether a promised rate is broken, and whether the labels are biased."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import beta, hypergeom

# Evidence is a log-likelihood ratio, in nats. It is never allowed below the floor, so a long sound record cannot hide
# a later change. Climbing from the floor to 0 by chance takes millions of labels on average.
_FLOOR = -13.0
# A new version has no sound record, so the test of its error starts here. At exactly the promised rate, the chance of
# ever reaching 0 from here is about 3%. An alarm also clears once the evidence has fallen back to this level.
_HEAD_START = -3.05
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


def alarms(failed: NDArray[np.bool_], allowed: NDArray[np.float64], head_start: bool) -> NDArray[np.bool_]:
    """After each outcome, whether the outcomes so far show more failures than their `allowed` probabilities give.

    These are Page's CUSUM tests, which can be looked at after every label without their false alarms adding up.
    """
    sharp = _cusum(_steps(failed, allowed, _SHARP_RISE), _HEAD_START if head_start else _FLOOR)
    return sharp | _cusum(_steps(failed, allowed, _SLOW_RISE), _FLOOR)


def watch_rate(failed: NDArray[np.bool_], allowed: NDArray[np.float64], head_start: bool) -> Finding:
    """The alarm's state after the last outcome. The change behind it is dated to where the evidence last turned."""
    ringing = alarms(failed, allowed, head_start)
    switches = np.flatnonzero(np.diff(ringing, prepend=False))
    if not len(switches):
        return Finding(False, 0)
    start, end = switches[-2] if len(switches) > 1 else 0, switches[-1]
    evidence = np.cumsum([0, *_steps(failed, allowed, _SHARP_RISE)[start:end]])
    return Finding(bool(ringing[-1]), int(start + (evidence.argmin() if ringing[-1] else evidence.argmax())))


def _steps(failed: NDArray[np.bool_], allowed: NDArray[np.float64], rise: float) -> list[float]:
    """Each outcome's evidence that the odds of failure are `rise` times what is allowed."""
    steps: list[float] = (failed * np.log(rise) - np.log1p(allowed * (rise - 1))).tolist()
    return steps


def _cusum(steps: list[float], evidence: float) -> NDArray[np.bool_]:
    ringing = [False]
    for step in steps:
        evidence = min(max(evidence + step, _FLOOR), _CEILING)
        ringing.append(evidence >= 0 or (ringing[-1] and evidence > _HEAD_START))
    return np.array(ringing[1:])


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
