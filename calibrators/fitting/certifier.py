"""Split the validation rows between fitting the scorer and certifying it, and record what the guarantees need."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..approaches import Approach
from ..backend import to_numpy
from ..certification import set_threshold
from ..chunks import in_chunks
from ..errors import DataError
from ..guarantees import MEASURED_COVERAGES, ROUNDING, Flags, Floats, Guarantees, doubt, prediction_sets, rounded
from ..maps import IDENTITY
from ..novelty import NoveltyFit
from ..recalibration import Recalibration
from ..scores import take
from .recalibrations import RecalibrationFitter
from .selection import choose_recipe

# The scorer has few parameters and only has to rank rows, so most rows are better spent on certifying.
_SCORER_SHARE = 0.25
# These limits keep the guarantees under 1 MB. More rows would tighten the bounds by very little.
_MAX_SCORER_ROWS, _MAX_CERTIFYING_ROWS = 10_000, 30_000
_MAX_THRESHOLDS = 250
# The mean size of a set is measured on about this many probabilities, and on at least this many rows.
_MEASURED_VALUES, _MEASURED_ROWS = 2**18, 500


class Outcome(NamedTuple):
    """How the certifying rows fare under one approach."""

    right: Flags
    set_sizes: tuple[float, ...]


class Certifier:
    """The split is seeded, and depends only on the number of rows."""

    def __init__(self, fitter: RecalibrationFitter, per_class: bool) -> None:
        order = torch.from_numpy(np.random.default_rng(1).permutation(len(fitter.labels))).to(fitter.labels.device)
        count = min(int(_SCORER_SHARE * len(order)), _MAX_SCORER_ROWS)
        own, self._rows = order[:count], order[count:][:_MAX_CERTIFYING_ROWS]
        self._scorer = _fit_scorer(fitter.maps.equivalent_logits[own], fitter.labels[own], per_class)

        def score(rows: Tensor) -> Floats:
            raw = take(fitter.raw, rows)
            passes = raw.log_probabilities[:, None]  # Approach 3 reads only the average, so one pass stands for all.
            return to_numpy(in_chunks(lambda some: self._scorer(passes[some], take(raw, some)), passes)[0])

        # The last candidate accepts everything.
        shares = np.linspace(0, 1, min(count, _MAX_THRESHOLDS) + 1)[1:-1]
        quantiles = np.quantile(_doubts(score(own)), shares, method="inverted_cdf") + ROUNDING
        self._thresholds = np.append(quantiles, np.finfo(np.float32).max).astype(np.float32)
        self._scored, self._labels = score(self._rows), to_numpy(fitter.labels[self._rows])
        self._of_truth = np.sort(rounded(self._scored[np.arange(len(self._labels)), self._labels]))

    def outcome(self, probabilities: Tensor) -> Outcome:
        """From the probabilities that one approach serves for all of the validation rows."""
        predicted = to_numpy(probabilities.argmax(1)[self._rows])
        measured = max(_MEASURED_ROWS, _MEASURED_VALUES // probabilities.shape[1])
        scored, served = self._scored[:measured], to_numpy(probabilities[self._rows[:measured]])
        sets = (prediction_sets(scored, served, set_threshold(self._of_truth, each)) for each in MEASURED_COVERAGES)
        return Outcome(
            right=(predicted == self._labels) & (self._scored.argmax(1) == self._labels),
            set_sizes=tuple(np.count_nonzero(each) / len(each) for each in sets),
        )

    def guarantees(self, outcomes: Mapping[Approach, Outcome], novelty: NoveltyFit) -> Guarantees:
        rows = to_numpy(self._rows)
        return Guarantees(
            scorer=self._scorer,
            thresholds=self._thresholds,
            doubts=_doubts(self._scored),
            right={approach: outcome.right for approach, outcome in outcomes.items()},
            novelty_by_logits=rounded(novelty.by_logits[rows]),
            novelty_by_features=None if novelty.by_features is None else rounded(novelty.by_features[rows]),
            of_truth=self._of_truth,
            set_sizes={approach: outcome.set_sizes for approach, outcome in outcomes.items()},
        )


def _fit_scorer(logits: Tensor, labels: Tensor, per_class: bool) -> Recalibration:
    try:
        fitter = RecalibrationFitter(logits, labels, is_part=True)
        # A temperature for each image would hardly change how the rows rank by confidence.
        recipe = choose_recipe(logits, labels, per_class, try_temperature=False)
        return fitter.follow(recipe, Approach.EQUIVALENT_LOGIT, is_auto=True)
    except DataError:
        # There are too few rows or mistakes to fit. The guarantees hold for any scorer, so the raw average will do.
        return Recalibration(Approach.EQUIVALENT_LOGIT, IDENTITY)


def _doubts(scored: Floats) -> Floats:
    return in_chunks(lambda rows: [doubt(scored[rows])], scored)[0]
