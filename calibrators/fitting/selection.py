"""What `method="auto"` chooses: a map, and whether a temperature for each image follows it.

It chooses by cross-validation under approach 3, which is the cheapest, and takes the simplest candidate that no other
clearly beats.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..approaches import Approach
from ..backend import log_softmax
from ..corrections import Correction
from ..errors import DataError
from ..quality import measure
from ..summaries import mean_and_error
from .class_terms import fit_class_terms
from .fitter import Fitter, MapMethod
from .image_temperature import TOP_CLASS_WEIGHT, fit_image_temperature

_SIMPLEST_FIRST: tuple[MapMethod, ...] = ("ts", "sp-ts", "sp-1", "sp-u", "spline")
# The temperature has more parameters than a map, so a fit to only half of the rows would undersell it.
_MAP_FOLDS, _TEMPERATURE_FOLDS = 2, 4
# A richer candidate is clearly better if it gains this many standard errors, and at least this many nats.
_STANDARD_ERRORS, _LEAST_GAIN = 2.0, 1e-3
# Where the ECE is noisier than this, which is below about 2,000 rows, it plays no part in the choice.
_MAX_ECE_NOISE = 0.005
# The choice rests on about this many logits at most, but on no fewer than this many rows where there are that many.
_MAX_LOGITS, _ENOUGH_ROWS = 2**21, 4000


@dataclass(frozen=True)
class Recipe:
    """The steps of a recalibration, in the order in which they are fitted and applied."""

    method: MapMethod
    shift: bool = False
    per_class: bool = False
    image_temperature: bool = False


def choose_recipe(logits: Tensor, labels: Tensor, per_class: bool, try_temperature: bool = True) -> Recipe:
    """Choose for the equivalent logits [N, 1, C]. With too few rows or mistakes to compare on, the choice is `ts`."""
    order = np.random.default_rng(0).permutation(len(labels))[: max(_ENOUGH_ROWS, _MAX_LOGITS // logits.shape[2])]
    rows = torch.from_numpy(order).to(labels.device)
    logits, labels = logits[rows], labels[rows]
    try:
        method, logs = _choose_map(logits, labels, prefer_simple=not per_class)
    except DataError:
        return Recipe("ts", per_class=per_class)
    if not try_temperature:
        return Recipe(method, per_class=per_class)
    if per_class:
        logs = _cross_corrected(fit_class_terms, logs, labels, _MAP_FOLDS)
    tempered = _cross_corrected(fit_image_temperature, logs, labels, _TEMPERATURE_FOLDS)
    return Recipe(method, per_class=per_class, image_temperature=_is_worth_a_temperature(logs, tempered, labels))


def _choose_map(logits: Tensor, labels: Tensor, prefer_simple: bool) -> tuple[MapMethod, Tensor]:
    """The method, and each row's log-probabilities from a fit of it that left the row out.

    Beside per-class terms a map's few parameters count for nothing, so there is then no reason to prefer a simple one.
    """
    folds = [
        (Fitter(logits[seen], labels[seen], is_part=True).rough(), logits[held, 0].double())
        for seen, held in _folds(labels, _MAP_FOLDS)
    ]

    def held_out(method: MapMethod) -> Tensor:
        return torch.cat([log_softmax(fitter.fit(method, Approach.EQUIVALENT_LOGIT)(x)) for fitter, x in folds])

    losses = {method: _losses(held_out(method), labels, 1) for method in _SIMPLEST_FIRST}
    method = best = min(losses, key=lambda each: losses[each].mean().item())
    if prefer_simple:
        method = next(each for each in losses if not _is_clear(*_gain(losses[each], losses[best])))
    return method, held_out(method)


def _cross_corrected(fit: Callable[[Tensor, Tensor], Correction], logs: Tensor, labels: Tensor, folds: int) -> Tensor:
    """Each row's log-probabilities after a correction that was fitted without it."""
    return torch.cat([fit(logs[seen], labels[seen])(logs[held]) for seen, held in _folds(labels, folds)])


def _folds(labels: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """For each fold, the indices of the rows to fit on and of the rows held out. The held rows come in order."""
    parts = torch.arange(len(labels), device=labels.device).tensor_split(count)
    return [(torch.cat(parts[:fold] + parts[fold + 1 :]), parts[fold]) for fold in range(count)]


def _is_worth_a_temperature(before: Tensor, after: Tensor, labels: Tensor) -> bool:
    """Whether it clearly lowers the loss, or else lowers the ECE by more than its noise at no visible cost in loss.

    The loss alone would miss it where the confidence is off by a point or two, which a log-loss barely notices.
    """
    gain, error = _gain(_losses(before, labels, TOP_CLASS_WEIGHT), _losses(after, labels, TOP_CLASS_WEIGHT))
    # If the probabilities were right, each bin's gap would be normal, and its absolute value would vary this much.
    confidence = before.amax(1).exp()
    ece_noise = math.sqrt((1 - 2 / math.pi) * (confidence * (1 - confidence)).sum().item()) / len(labels)
    ece_gain = measure(before.exp(), labels).ece - measure(after.exp(), labels).ece
    return _is_clear(gain, error) or (ece_noise < min(ece_gain, _MAX_ECE_NOISE) and gain > -error)


def _gain(before: Tensor, after: Tensor) -> tuple[float, float]:
    """How much the mean loss falls, and the standard error of that."""
    return mean_and_error(before - after)


def _is_clear(gain: float, error: float) -> bool:
    return gain > max(_STANDARD_ERRORS * error, _LEAST_GAIN)


def _losses(logs: Tensor, labels: Tensor, weight: float) -> Tensor:
    """Each row's NLL, plus `weight` times the log-loss of the claim that its top class is right."""
    log_confidence, predicted = logs.max(1)
    log_error = log_confidence.expm1().neg().clamp_min(1e-15).log()
    claim = torch.where(predicted == labels, log_confidence, log_error)
    return -logs.gather(1, labels[:, None])[:, 0] - weight * claim
