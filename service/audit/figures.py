"""What the labelled answers show: live accuracy, error, coverage and calibration, and whether the guarantees hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from sqlalchemy import Row

from ...calibrators.quality import reliability
from .evidence import is_biased, share_interval, watch_rate

Answers: TypeAlias = Sequence[Row[Any]]
"""Rows of the audit sample's table of answers, in the order that they were drawn."""

FIGURES = ("accuracy", "accepted_error", "coverage", "ece")
BIASED = (
    "the labelled images are a biased part of those that were drawn, so they would mislead; label the drawn images "
    "whatever their decision, confidence or class"
)


@dataclass(frozen=True)
class AuditFigures:
    """Each figure has a 95% interval, and is null while there are no labels for it or the labels are biased."""

    labelled: int = 0
    """How many recent labels of the active version's answers the figures rest on."""
    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None
    accepted_error: float | None = None
    accepted_error_interval: tuple[float, float] | None = None
    coverage: float | None = None
    coverage_interval: tuple[float, float] | None = None
    ece: float | None = None
    ece_interval: tuple[float, float] | None = None
    guarantee_broken: bool = False
    """Whether the error bound or the coverage is broken beyond chance."""
    biased: bool = False
    note: str | None = None


class GuaranteeState(NamedTuple):
    are_broken: bool
    steady_since: float
    """The time since which they have been in their present state; 0 if that has never changed."""


def measure_answers(labelled: Answers, guarantee_broken: bool) -> AuditFigures:
    correct = np.array([row.label == row.predicted for row in labelled])
    outcomes = {
        "accuracy": correct,
        "accepted_error": np.array([row.label != row.predicted for row in labelled if row.accepted]),
        "coverage": np.array([_is_covered(row) for row in labelled if row.prediction_set]),
    }
    figures: dict[str, Any] = {}
    for name, happened in outcomes.items():
        if len(happened):
            figures[name] = float(happened.mean())
            figures[f"{name}_interval"] = share_interval(int(happened.sum()), len(happened))
    figures["ece"], figures["ece_interval"] = _ece(np.array([row.confidence for row in labelled]), correct)
    return AuditFigures(len(labelled), **figures, guarantee_broken=guarantee_broken)


def check_guarantees(labelled: Answers) -> GuaranteeState:
    """Test one version's answers, each against the error and the coverage that its own request asked for."""
    accepted = [(row.drawn, row.label != row.predicted, row.max_error) for row in labelled if row.accepted]
    with_sets = [(row.drawn, not _is_covered(row), 1 - row.coverage) for row in labelled if row.prediction_set]
    are_broken, since = False, 0.0
    # Coverage holds only on average over validation sets, so a small shortfall is expected and gets no head start.
    for outcomes, head_start in ((accepted, True), (with_sets, False)):
        if outcomes:
            times, failed, allowed = map(np.array, zip(*outcomes, strict=True))
            finding = watch_rate(failed, allowed, head_start)
            are_broken |= finding.is_broken
            since = max(since, times[finding.changed_at - 1] if finding.changed_at else 0)
    return GuaranteeState(are_broken, since)


def labels_are_biased(drawn: Answers) -> bool:
    """Whether being labelled depends on an answer's decision, flag, confidence or class."""
    labelled, predicted, confidence, accepted, flagged = (np.array(each, float) for each in zip(*drawn, strict=True))
    is_labelled = ~np.isnan(labelled)
    commonest = {*_commonest(predicted), *_commonest(predicted[is_labelled])}
    groups = [accepted == 1, flagged == 1, *(predicted == each for each in commonest)]
    groups += [confidence < edge for edge in np.quantile(confidence, [0.1, 0.3, 0.5, 0.7, 0.9])]
    return is_biased(is_labelled, np.array(groups))


def _commonest(classes: NDArray[np.float64]) -> list[float]:
    """A class outside the commonest twenty has too small a share to bias the figures."""
    distinct, counts = np.unique(classes, return_counts=True)
    return list(distinct[np.argsort(-counts)[:20]])


def _is_covered(row: Row[Any]) -> bool:
    return bool(row.prediction_set[row.label // 8] >> row.label % 8 & 1)


def _ece(confidence: NDArray[np.float64], correct: NDArray[np.bool_]) -> tuple[float, tuple[float, float]]:
    """The interval gives each bin's gap a margin for noise. Summed, those margins also cover the ECE's upward bias."""
    bins = reliability(torch.from_numpy(confidence), torch.from_numpy(correct))
    rows = np.array([each.rows for each in bins])
    accuracy = np.array([each.accuracy for each in bins])
    weights = rows / len(correct)
    ece = float(weights @ np.abs([each.confidence for each in bins] - accuracy))
    smoothed = (accuracy * rows + 1) / (rows + 2)
    noise = weights * np.sqrt(smoothed * (1 - smoothed) / rows)
    spread, bias = 1.96 * float(np.linalg.norm(noise)), np.sqrt(2 / np.pi) * float(noise.sum())
    return ece, (max(0.0, ece - bias - spread), min(1.0, ece + spread))
