"""Join the distances and the entropy into one score, and place it among those of the validation rows."""

from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from ..packed import PackedArray
from ..summaries import evenly_spaced
from .distance import Floats
from .layers import EarlyLayers, LastLayer

_FOLDS = 3
_RUNS_IN_A_FOLD = 8
_MOST_FITTED_ROWS = 8192
_REFERENCE_POINTS = 2000
_CHUNK_ROWS = 256

# Scores are tabulated up to the validation rows' 90th percentile, and an exponential tail takes over from there.
_TABULATED_SHARES = np.linspace(0, 0.9, 19)
_TABULATED_SURPRISES = -np.log1p(-_TABULATED_SHARES)


class Evidence(NamedTuple):
    """What a detector reads, with one row for each image."""

    features: Floats
    """[N, D], the early ones first."""
    entropy: Floats

    def take(self, rows: Any) -> "Evidence":
        return Evidence(self.features[rows], self.entropy[rows])


class Surprise(BaseModel):
    """Turns a score into −log of the share of validation rows that exceed it, so that unlike scores can be added.

    The tail lets garbage be more surprising than the oddest validation row, with which it would otherwise only tie.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    quantiles: PackedArray
    tail_scale: Annotated[FiniteFloat, Field(gt=0)]

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if self.quantiles.shape != _TABULATED_SHARES.shape:
            raise ValueError(f"a score needs {len(_TABULATED_SHARES)} quantiles")
        return self

    @classmethod
    def fit(cls, scores: Floats) -> Self:
        quantiles = np.quantile(scores, _TABULATED_SHARES)
        mean_excess = np.maximum(scores - quantiles[-1], 0).mean() / (1 - _TABULATED_SHARES[-1])
        return cls(quantiles=quantiles, tail_scale=max(float(mean_excess), 1e-6))

    def __call__(self, scores: Floats) -> Floats:
        beyond: Floats = np.maximum(scores - self.quantiles[-1], 0) / self.tail_scale
        return np.interp(scores, self.quantiles, _TABULATED_SURPRISES) + beyond


class Scorer(BaseModel):
    """Gives each image up to three scores: its distance in the early layers and in the last, and its entropy."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    early: EarlyLayers | None
    last: LastLayer | None

    @classmethod
    def fit(cls, features: Floats, early_width: int, classes: NDArray[np.integer[Any]]) -> Self:
        early, last = np.split(features, [early_width], 1)
        return cls(
            early=EarlyLayers.fit(early) if early.size else None,
            last=LastLayer.fit(last, classes) if last.size else None,
        )

    def __call__(self, evidence: Evidence) -> list[Floats]:
        scores = [evidence.entropy]
        if self.early:
            scores.append(self.early(evidence.features[:, : self.early.width]))
        if self.last:
            scores.append(self.last(evidence.features[:, -self.last.width :]))
        return scores

    @property
    def parts(self) -> list[EarlyLayers | LastLayer]:
        return [part for part in (self.early, self.last) if part]


class Detector(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    scorer: Scorer
    surprises: tuple[Surprise, ...]
    """One for each of the scorer's scores."""
    reference: PackedArray
    """Quantiles of the validation rows' total surprise."""
    reference_rows: Annotated[int, Field(ge=1, lt=2**31)]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(self.surprises) != 1 + len(self.scorer.parts):
            raise ValueError("a detector needs one table for each of its scores")
        if self.reference.ndim != 1 or not self.reference.size or (np.diff(self.reference) < 0).any():
            raise ValueError("a detector's reference must be a sorted list of scores")
        return self

    @property
    def width(self) -> int:
        return sum(part.width for part in self.scorer.parts)

    def percentile(self, evidence: Evidence) -> Floats:
        return self.rank(total_surprise(self.surprises, self.scorer(evidence)))

    def rank(self, totals: Floats) -> Floats:
        """The share of validation rows with a lower total. NaN, from features that overflowed, ranks above them all."""
        return self.reference.searchsorted(totals) / len(self.reference)


def fit_detector(evidence: Evidence, early_width: int, classes: NDArray[np.integer[Any]]) -> tuple[Detector, Floats]:
    """A detector, and each row's percentile under a scorer that was fitted without it.

    Each fold's rows are scored by a scorer fitted on the other folds, and those scores set the percentiles. One of
    these scorers is kept. A scorer fitted on every row would find new images closer than the reference says.
    """
    distinct, copies = _distinct_rows(evidence.features)
    folds = np.arange(len(distinct)) * min(len(distinct), _FOLDS * _RUNS_IN_A_FOLD) // len(distinct) % _FOLDS
    scores = np.empty((len(distinct), 1 + (early_width > 0) + (early_width < evidence.features.shape[1])))
    for fold in np.unique(folds):
        held, others = distinct[folds == fold], distinct[folds != fold]
        fitted = evenly_spaced(others if len(others) else held, _MOST_FITTED_ROWS)
        scorer = Scorer.fit(evidence.features[fitted], early_width, classes[fitted])
        chunks = np.split(held, range(_CHUNK_ROWS, len(held), _CHUNK_ROWS))
        scores[folds == fold] = np.concatenate([np.stack(scorer(evidence.take(rows)), 1) for rows in chunks])

    surprises = tuple(map(Surprise.fit, scores.T))
    totals = total_surprise(surprises, list(scores.T))
    reference = evenly_spaced(np.sort(totals), _REFERENCE_POINTS)
    detector = Detector(scorer=scorer, surprises=surprises, reference=reference, reference_rows=len(distinct))
    return detector, detector.rank(totals)[copies]


def total_surprise(surprises: tuple[Surprise, ...], scores: list[Floats]) -> Floats:
    first, *others = (surprise(score) for surprise, score in zip(surprises, scores, strict=True))
    return sum(others, first)


def _distinct_rows(features: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The index of each distinct row, and for every row its place in that list.

    A copy of a row in another fold would make that row look perfectly familiar. Exact copies are therefore counted
    once, and the list is sorted along a random direction, so that near copies are neighbours and share a fold.
    """
    direction = np.random.default_rng(0).standard_normal(features.shape[1])
    positions = np.einsum("nd,d->n", features, direction).round(9)  # The last bits depend on a row's place in memory.
    _, distinct, copies = np.unique(positions, return_index=True, return_inverse=True)
    return distinct, copies
