"""Refit as the service would, and see what it accepts, flags and puts in its sets among rows that it has not seen."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..approaches import Approach
from ..backend import to_numpy
from ..calibration import Calibration
from ..fitting.calibrate import calibrate
from ..fitting.fitter import Method
from ..prediction import Policy, Prediction
from ..quality import auroc, fpr_at_95_tpr
from ..scores import SCORES
from ..validation_set import UnlabelledSet, ValidationSet
from .results import Acceptance, Decisions, Detection, ForeignSet, SetSize

_ERRORS = (0.01, 0.02, 0.05, 0.1)
_COVERAGES = (0.8, 0.9, 0.95, 0.99)
_DETECTION_SCORES = ("novelty", *SCORES)
_CURVE_POINTS = 100


class Split(NamedTuple):
    fitted: ValidationSet
    test: ValidationSet
    ood: Mapping[str, UnlabelledSet]


class _Outcome(NamedTuple):
    """How one split's rows fared. The last axis of every array runs over rows."""

    confidence: NDArray[Any]
    wrong: NDArray[Any]
    flagged: NDArray[Any]
    accepted: NDArray[Any]
    """One line for each error rate. The next two fields have one for each coverage."""
    set_size: NDArray[Any]
    covered: NDArray[Any]


def measure_decisions(splits: Iterable[Split], method: Method, policy: Policy) -> Decisions:
    policy = replace(policy, approach=Approach.EQUIVALENT_LOGIT)
    errors, coverages = sorted({*_ERRORS, policy.max_error}), sorted({*_COVERAGES, policy.coverage})
    outcomes, comparisons = [], []
    for fitted, test, ood in splits:
        calibration = calibrate(fitted, method, [Approach.EQUIVALENT_LOGIT])
        outcomes.append(_outcome(calibration, test, policy, errors, coverages))
        comparisons.append({name: _compare(calibration, test, each) for name, each in ood.items()})

    pooled = _Outcome(*(np.concatenate(parts, -1) for parts in zip(*outcomes, strict=True)))
    return Decisions(
        method=method,
        splits=len(outcomes),
        policy=policy,
        held_out_flagged=float(pooled.flagged.mean()),
        accept=tuple(
            Acceptance(error, float(accepted.mean()), float(pooled.wrong[accepted].mean()) if accepted.any() else None)
            for error, accepted in zip(errors, pooled.accepted, strict=True)
        ),
        sets=tuple(map(SetSize, coverages, pooled.set_size.mean(1).tolist(), pooled.covered.mean(1).tolist())),
        ood={name: _foreign_set([each[name] for each in comparisons], policy) for name in comparisons[0]},
        error_curve=_error_curve(pooled.confidence, pooled.wrong),
    )


def _outcome(
    calibration: Calibration, test: ValidationSet, policy: Policy, errors: Sequence[float], coverages: Sequence[float]
) -> _Outcome:
    """Accepting and the sets do not depend on each other, so one answer serves for an error rate and a coverage."""
    pairs = zip_longest(errors, coverages, fillvalue=0.5)
    answers: Any = [_answer(calibration, test, replace(policy, max_error=e, coverage=c)) for e, c in pairs]
    labels, sets = to_numpy(test.labels), [each.prediction_set for each in answers[: len(coverages)]]
    return _Outcome(
        confidence=answers[0].probabilities.max(1),
        wrong=answers[0].probabilities.argmax(1) != labels,
        flagged=answers[0].flagged,
        accepted=np.stack([each.accepted for each in answers[: len(errors)]]),
        set_size=np.stack([each.sum(1) for each in sets]),
        covered=np.stack([each[np.arange(len(labels)), labels] for each in sets]),
    )


class _Comparison(NamedTuple):
    """The percentiles [scores, N] of the test rows and of an OOD set, under the same detector."""

    detector: str
    inside: NDArray[Any]
    outside: NDArray[Any]


def _compare(calibration: Calibration, test: ValidationSet, foreign: UnlabelledSet) -> _Comparison:
    has_features = test.features is not None and foreign.features is not None

    def percentiles(data: UnlabelledSet) -> NDArray[Any]:
        answers = _answer(calibration, data if has_features else replace(data, features=None), Policy())
        return np.stack([getattr(answers, f"{score}_percentile") for score in _DETECTION_SCORES])

    return _Comparison("features" if has_features else "logits", percentiles(test), percentiles(foreign))


def _foreign_set(comparisons: Sequence[_Comparison], policy: Policy) -> ForeignSet:
    def detection(inside: torch.Tensor, outside: torch.Tensor) -> Detection:
        flagged = ((each > policy.ood_percentile).double().mean().item() for each in (outside, inside))
        return Detection(auroc(inside, outside), fpr_at_95_tpr(inside, outside), *flagged)

    detectors, *parts = zip(*comparisons, strict=True)
    inside, outside = (torch.from_numpy(np.concatenate(each, 1)) for each in parts)
    return ForeignSet(detectors[0], dict(zip(_DETECTION_SCORES, map(detection, inside, outside), strict=True)))


def _answer(calibration: Calibration, data: UnlabelledSet, policy: Policy) -> Prediction[NDArray[Any]]:
    return calibration.apply(to_numpy(data.logits), None if data.features is None else to_numpy(data.features), policy)


def _error_curve(confidence: NDArray[Any], wrong: NDArray[Any]) -> tuple[tuple[float, float], ...]:
    mistakes = wrong[np.argsort(-confidence, kind="stable")].cumsum()
    counts = np.unique(np.ceil(np.linspace(0, len(wrong), _CURVE_POINTS + 1)[1:]).astype(int))
    return tuple(zip((counts / len(wrong)).tolist(), (mistakes[counts - 1] / counts).tolist(), strict=True))
