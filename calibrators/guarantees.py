"""Prediction sets and the decision to accept or review, each with a guarantee that holds for finite samples.

Both come from a *scorer*: a second recalibration, fitted on part of the validation rows. The other rows certify it.
What they scored is kept row by row, so that any error rate or coverage can be certified later with no refit.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, FiniteFloat, model_validator

from .approaches import Approach
from .certification import Tally, loosest_certified, most_flagged, rows_to_certify, set_threshold
from .packed import PackedArray
from .recalibration import Recalibration

Floats: TypeAlias = NDArray[np.floating[Any]]
Flags: TypeAlias = NDArray[np.bool_]

# The mean size of a set is measured at these coverages, and interpolated between them.
MEASURED_COVERAGES = (0.1, 0.3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999)

# Thresholds lie this far beyond the scores that they come from. So rows that tie in a fit fall on the same side when
# they are served, although another device or float type rounds their scores differently.
ROUNDING = 1e-3

_CACHED_THRESHOLDS = 256


class AcceptRule(NamedTuple):
    """All that the threshold for accepting depends on."""

    approach: Approach
    max_error: float
    ood_percentile: float
    feature_rows: int | None
    """The size of the feature detector's reference sample, or None if the flags come from the logits."""


class Guarantees(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    scorer: Recalibration
    thresholds: PackedArray
    """The candidates for accepting, strictest first: evenly spaced quantiles of the doubt of the scorer's own rows."""
    doubts: PackedArray
    """The doubt of each certifying row. The next three fields have the same order."""
    right: dict[Approach, PackedArray]
    """Whether both the scorer and the approach predicted the row's label."""
    novelty_by_logits: PackedArray
    novelty_by_features: PackedArray | None
    of_truth: PackedArray
    """The scorer's log-probability for each certifying row's true class, sorted."""
    set_sizes: dict[Approach, tuple[FiniteFloat, ...]]
    """The mean size of a set at each of `MEASURED_COVERAGES`."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        by_row = [self.doubts, self.novelty_by_logits, self.novelty_by_features, self.of_truth, *self.right.values()]
        if any(each is not None and each.shape != (self.doubts.size,) for each in by_row):
            raise ValueError("guarantees need one entry for each certifying row in each of their arrays")
        if any(
            each.ndim != 1 or not each.size or (each[1:] < each[:-1]).any() for each in (self.thresholds, self.of_truth)
        ):
            raise ValueError("the thresholds and the true classes' scores must be sorted lists")
        if any(each.dtype != bool for each in self.right.values()):
            raise ValueError("`right` must hold booleans")
        if {len(sizes) for sizes in self.set_sizes.values()} != {len(MEASURED_COVERAGES)}:
            raise ValueError(f"each approach needs {len(MEASURED_COVERAGES)} set sizes")
        return self

    def decide(self, scored: Floats, served: Floats, rule: AcceptRule, coverage: float) -> tuple[Flags, Flags]:
        """From the scorer's log-probabilities and the served probabilities: which rows are sure, and their sets.

        A row that is sure is accepted unless it is flagged.
        """
        sure = (doubt(scored) <= self._max_doubt(rule)) & (scored.argmax(-1) == served.argmax(-1))
        return sure, prediction_sets(scored, served, set_threshold(self.of_truth, coverage))

    def share_accepted(self, rule: AcceptRule) -> float:
        """The share of the certifying rows that this rule accepts."""
        return float(np.mean(self._unflagged(rule) & (self.doubts <= self._max_doubt(rule))))

    def growth_needed(self, rule: AcceptRule) -> float:
        """Roughly how many times as many rows it would take to certify a rule that these rows cannot."""
        claimed_error = np.exp(-np.logaddexp(0, -self.doubts.astype(np.float64)))
        expected_wrong = self._totals(claimed_error * self._unflagged(rule))
        return rows_to_certify(self._tally(rule), expected_wrong, rule.max_error) / len(self.doubts)

    def mean_set_size(self, approach: Approach, coverage: float) -> float:
        return float(np.interp(coverage, MEASURED_COVERAGES, self.set_sizes[approach]))

    def _max_doubt(self, rule: AcceptRule) -> float:
        if (found := self._cache.get(rule)) is None:
            hidden = 0.0
            if rule.feature_rows is not None and self.novelty_by_features is None:
                hidden = most_flagged(rule.ood_percentile, rule.feature_rows)
            index = loosest_certified(self._tally(rule), rule.max_error, hidden)
            if len(self._cache) >= _CACHED_THRESHOLDS:
                self._cache.clear()
            found = self._cache[rule] = -math.inf if index is None else float(self.thresholds[index])
        return found

    def _tally(self, rule: AcceptRule) -> Tally:
        unflagged = self._unflagged(rule)
        accepted, wrong = self._totals(unflagged), self._totals(unflagged & ~self.right[rule.approach])
        return Tally(accepted.astype(np.int64), wrong.astype(np.int64), len(self.doubts))

    def _totals(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """For each threshold, the sum of the values of the certifying rows that are within it."""
        count = len(self.thresholds)
        return np.bincount(self._first_threshold, values, count + 1)[:count].cumsum(dtype=np.float64)

    def _unflagged(self, rule: AcceptRule) -> Flags:
        """Where the rows had no features to flag them by, all count as unflagged, and the bound allows for that."""
        novelty = self.novelty_by_logits if rule.feature_rows is None else self.novelty_by_features
        return np.ones(len(self.doubts), bool) if novelty is None else novelty <= rule.ood_percentile

    @cached_property
    def _first_threshold(self) -> NDArray[np.intp]:
        return np.searchsorted(self.thresholds, self.doubts)

    @cached_property
    def _cache(self) -> dict[AcceptRule, float]:
        return {}


def doubt(logs: Floats) -> NDArray[np.float32]:
    """The log-odds that the top class is wrong. Unlike 1 − confidence, it does not round to 0 for very sure rows."""
    ranked = np.sort(logs)
    others = np.exp(ranked[:, :-1] - ranked[:, -2:-1]).sum(-1)
    return rounded(np.log(others) + (ranked[:, -2] - ranked[:, -1]))


def prediction_sets(scored: Floats, served: Floats, threshold: float) -> Flags:
    """The classes whose score reaches the threshold, and any that the served probabilities rank at least as high.

    So a set is always the top few classes of the answer, and is never empty. Adding classes cannot lower coverage.
    """
    least = np.where(scored >= threshold - ROUNDING, served, served.max(-1, keepdims=True)).min(-1, keepdims=True)
    return np.asarray(served >= least)


def rounded(scores: Floats) -> NDArray[np.float32]:
    return np.maximum(scores, -1e38).astype(np.float32)
