"""The statistics behind the two guarantees: which thresholds a sample of independent labelled rows can certify."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, betaincinv, rel_entr

# The chance, over the draw of the validation rows, that the bound on the error of accepted images does not hold.
RISK = 0.05
# Where the rows' flags are unknown, two more quantities need bounds. Each takes this much of the risk.
_SIDE_RISK = 0.005
# Each start of the sequence of tests has this many times the rows of the start before it.
_START_RATIO = 3


class Tally(NamedTuple):
    """What each candidate threshold would accept of the certifying rows, with the strictest threshold first."""

    accepted: NDArray[np.int64]
    wrong: NDArray[np.int64]
    rows: int
    """How many certifying rows there are."""


def set_threshold(of_truth: NDArray[Any], coverage: float) -> float:
    """The score that a new row's true class reaches with probability `coverage`, given the sorted scores of n rows.

    The new row's score is equally likely to take each of the n + 1 ranks, and ties only help (split conformal
    prediction). With too few rows no finite threshold is safe.
    """
    rank = min(math.floor((len(of_truth) + 1) * (1 - coverage) + 1e-9), len(of_truth))
    return float(of_truth[rank - 1]) if rank else -math.inf


def loosest_certified(tally: Tally, max_error: float, hidden_flags: float = 0) -> int | None:
    """The index of the loosest threshold whose error rate is at most `max_error`, with confidence 1 − RISK.

    Each threshold gets an exact binomial test, strictest first (Learn then Test; Angelopoulos et al., 2021). A test
    that passes hands its share of the risk on to the next, and one that fails loses it. The risk is shared between a
    few starting points, so that one unlucky error among the surest rows does not end the search. This is the fallback
    procedure of Wiens (2003), under which the chance of any false pass is at most the whole risk.

    `hidden_flags` is the largest share of all images that flags may remove without the tally showing it.
    """
    risk, limit = RISK, np.full(len(tally.accepted), max_error)
    if hidden_flags:
        # At worst the flags remove only right answers. Then the same errors fall on a smaller share of the images.
        risk -= 2 * _SIDE_RISK
        least_share = betaincinv(np.maximum(tally.accepted, 1e-3), tally.rows - tally.accepted + 1, _SIDE_RISK)
        limit *= 1 - hidden_flags / np.maximum(least_share, hidden_flags)
    p_values = bdtr(tally.wrong, tally.accepted, limit)

    # Start with twice the rows that a test needs, so that it can bear an error, unless that would be most of the rows.
    needed_share = _rows_to_pass(0, max_error) / tally.rows
    first_share = max(min(2 * needed_share, max(1.15 * needed_share, 0.5)), 3 * hidden_flags)
    starts = _starts(first_share, len(p_values))
    loosest, level = None, 0.0
    for index, p_value in enumerate(p_values.tolist()):
        level += risk / len(starts) * (index in starts)
        if level and p_value <= level:
            loosest = index
        else:
            level = 0
    return loosest


def most_flagged(ood_percentile: float, reference_rows: int) -> float:
    """An upper bound on the share of ordinary images that a detector flags. Its percentiles come from a sample."""
    rank = max(1, math.floor(ood_percentile * reference_rows))
    return 1 - float(betaincinv(rank, reference_rows - rank + 1, _SIDE_RISK))


def rows_to_certify(tally: Tally, expected_wrong: NDArray[np.float64], max_error: float) -> float:
    """Roughly how many certifying rows it would take for some threshold to pass. This is an estimate and no bound.

    The error rate at a threshold is taken to lie midway between what the rows show and what the probabilities claim,
    because a short run with no error is mostly luck.
    """
    accepted = np.maximum(tally.accepted, 1)
    rates = (tally.wrong + expected_wrong) / (2 * accepted)
    needs = [
        _rows_to_pass(rate, max_error) * tally.rows / count
        for rate, count in zip(rates.tolist(), tally.accepted.tolist(), strict=True)
        if count and rate < max_error
    ]
    # If no threshold looks good enough, only images surer than all of these could pass, and those are rare.
    least = min([*needs, _rows_to_pass(0, max_error) * tally.rows])
    # The best-looking threshold flatters the rows, and each start of the tests has only part of the risk.
    return 2 * max(least, tally.rows)


def _rows_to_pass(rate: float, max_error: float) -> float:
    """How many accepted rows a test needs at this error rate (Chernoff's bound). With no errors, 5% takes 59."""
    divergence = rel_entr(rate, max_error) + (1 - rate) * (math.log1p(-rate) - math.log1p(-max_error))
    return -math.log(RISK) / max(float(divergence), 1e-15)


def _starts(first_share: float, thresholds: int) -> set[int]:
    """Where testing starts. Threshold i is expected to accept a share (i + 1) / thresholds of the rows.

    The starts depend on no certifying row's score or label, or the tests would not be exact.
    """
    share, starts = first_share, set()
    while share < 1:
        starts.add(int(share * thresholds))
        share *= _START_RATIO
    return starts or {thresholds - 1}
