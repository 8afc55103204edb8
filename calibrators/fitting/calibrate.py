"""Fit a calibration to a validation set: a recalibration for each approach, the novelty detector and the guarantees."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from ..backend import to_numpy
from ..calibration import REFERENCE_POINTS, Calibration
from ..files.checks import Array
from ..maps import Map
from ..novelty import Novelty, fit_novelty
from ..profile import Profile
from ..suitability import allowed_approaches
from ..summaries import evenly_spaced
from ..validation_set import ValidationSet
from .certifier import Certifier
from .fitter import Method
from .recalibrations import RecalibrationFitter


def fit(
    logits: Array,
    labels: Array,
    method: Method = "auto",
    approaches: Iterable[int] | None = None,
    *,
    shift: bool = False,
    per_class: bool = False,
    features: Array | None = None,
    early_features: int = 0,
) -> Calibration:
    """Fit to logits [N, L, C] or [N, C], on the device that they are on, under every approach that they allow.

    With the network's `features` [N, D], whose first `early_features` columns come from its early layers, the novelty
    detector can read those too.
    """
    data = ValidationSet.of(logits, labels, features=features, early_features=early_features)
    return calibrate(data, method, approaches, shift=shift, per_class=per_class)


def fit_map(logits: Array, labels: Array, method: Method = "sp-ts", approach: int = 3, *, shift: bool = False) -> Map:
    """Fit the map alone. This is much quicker than `fit`, which also finds percentiles and guarantees."""
    data, method = ValidationSet.of(logits, labels), _with_shift(method, shift)
    (chosen,) = allowed_approaches(data, method, [approach])
    fitter = RecalibrationFitter(data.logits, data.labels)
    return fitter.maps.fit(fitter.recipe(method).method, chosen, shift)


def calibrate(
    data: ValidationSet,
    method: Method = "auto",
    approaches: Iterable[int] | None = None,
    *,
    shift: bool = False,
    per_class: bool = False,
    previous: Novelty | None = None,
) -> Calibration:
    """If the data have no features, the calibration keeps the feature detector of `previous`."""
    method = _with_shift(method, shift)
    wanted = allowed_approaches(data, method, approaches)
    fitter = RecalibrationFitter(data.logits, data.labels)
    certifier = Certifier(fitter, per_class)
    fitted, references, uncorrected, outcomes = {}, {}, {}, {}
    for approach in wanted:
        fitted[approach] = fitter.fit(method, approach, shift, per_class)
        probabilities, scores = fitter.score(fitted[approach])
        references[approach], outcomes[approach] = _quantiles(scores), certifier.outcome(probabilities)
        if fitted[approach].corrections:
            uncorrected[approach] = _quantiles(fitter.score(replace(fitted[approach], corrections=())).scores)
    novelty = fit_novelty(data, previous)
    return Calibration(
        method=method,
        chosen=fitter.recipe(method, shift, per_class).method if method == "auto" else None,
        maps={approach: each.map for approach, each in fitted.items()},
        corrections={approach: each.corrections for approach, each in fitted.items() if each.corrections},
        classes=data.classes,
        passes=data.passes,
        rows=len(data),
        normalised=data.normalised,
        fingerprint=data.fingerprint,
        dropout_digest=data.dropout_digest,
        references=references,
        uncorrected_references=uncorrected,
        novelty=novelty.novelty,
        profile=Profile.of(data),
        guarantees=certifier.guarantees(outcomes, novelty),
    )


def _with_shift(method: Method, shift: bool) -> Method:
    """The learned shift is part of a softplus map, so asking for it settles what `auto` would choose."""
    return "sp-ts" if shift and method == "auto" else method


def _quantiles(scores: Tensor) -> Any:
    return [evenly_spaced(np.sort(score), REFERENCE_POINTS).tolist() for score in to_numpy(scores)]
