"""What `method="auto"` chooses: a map, and whether a temperature for each image follows it.

Each half of the rows is scored by fits to the other half, under approach 3, which is the cheapest.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..approaches import Approach
from ..backend import log_softmax
from ..errors import DataError
from .class_terms import fit_class_terms
from .fitter import Fitter, MapMethod
from .image_temperature import fit_image_temperature

K = TypeVar("K")

# Enough for choosing, and for maps that are only one step of a recalibration. It is in nats of mean NLL.
ROUGH_TOLERANCE = 1e-4

_SIMPLEST_FIRST: tuple[MapMethod, ...] = ("ts", "sp-ts", "sp-1", "sp-u", "spline")
# A richer candidate is clearly better if it gains this many standard errors, and at least this many nats.
_STANDARD_ERRORS, _LEAST_GAIN = 1.0, 1e-3
# The choice rests on about this many logits at most, but on no fewer than this many rows where there are that many.
_MAX_LOGITS, _ENOUGH_ROWS = 2**21, 4000


@dataclass(frozen=True)
class Recipe:
    """The steps of a recalibration, in the order in which they are fitted and applied."""

    method: MapMethod
    shift: bool = False
    per_class: bool = False
    image_temperature: bool = False


def choose_recipe(logits: Tensor, labels: Tensor, per_class: bool) -> Recipe:
    """Choose for the equivalent logits [N, 1, C]. With too few rows or mistakes to compare on, the choice is `ts`."""
    order = np.random.default_rng(0).permutation(len(labels))[: max(_ENOUGH_ROWS, _MAX_LOGITS // logits.shape[2])]
    halves = [(logits[rows], labels[rows]) for rows in torch.from_numpy(order).to(labels.device).tensor_split(2)]
    with suppress(DataError):
        return _cross_validate(halves, per_class)
    return Recipe("ts", per_class=per_class)


def _cross_validate(halves: list[tuple[Tensor, Tensor]], per_class: bool) -> Recipe:
    fitters = [Fitter(*half, ROUGH_TOLERANCE, is_part=True) for half in halves]
    truths = [labels for _, labels in halves]

    def mapped(method: MapMethod, fitted: int, scored: int) -> Tensor:
        return log_softmax(fitters[fitted].fit(method, Approach.EQUIVALENT_LOGIT)(halves[scored][0][:, 0].double()))

    pairs = ((0, 1), (1, 0))
    method = _simplest_good(
        {
            method: torch.cat([_losses(mapped(method, fitted, held), truths[held]) for fitted, held in pairs])
            for method in _SIMPLEST_FIRST
        }
    )
    without, with_temperature = [], []
    for fitted, held in pairs:
        seen, unseen = mapped(method, fitted, fitted), mapped(method, fitted, held)
        if per_class:
            terms = fit_class_terms(seen, truths[fitted])
            seen, unseen = terms(seen), terms(unseen)
        without.append(_losses(unseen, truths[held]))
        with_temperature.append(_losses(fit_image_temperature(seen, truths[fitted])(unseen), truths[held]))
    image_temperature = _simplest_good({False: torch.cat(without), True: torch.cat(with_temperature)})
    return Recipe(method, per_class=per_class, image_temperature=image_temperature)


def _simplest_good(losses: Mapping[K, Tensor]) -> K:
    """The first candidate that the best one does not clearly beat, given each candidate's loss on the same rows."""
    best = min(losses.values(), key=lambda each: each.mean().item())

    def is_beaten(loss: Tensor) -> bool:
        gain = loss - best
        return gain.mean().item() > max(_STANDARD_ERRORS * gain.std().item() / math.sqrt(len(gain)), _LEAST_GAIN)

    return next(candidate for candidate, loss in losses.items() if not is_beaten(loss))


def _losses(logs: Tensor, labels: Tensor) -> Tensor:
    """Each row's NLL, plus the log-loss of the claim that its top class is right."""
    log_confidence, predicted = logs.max(1)
    log_error = log_confidence.expm1().neg().clamp_min(1e-15).log()
    return -logs.gather(1, labels[:, None])[:, 0] - torch.where(predicted == labels, log_confidence, log_error)
