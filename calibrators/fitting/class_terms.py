"""Fit per-class terms to an approach's log-probabilities.

The ridge penalty on each group of terms grows with the size of the group and shrinks with the number of rows, as in the
structured matrix scaling of Berta, Holzmüller, Jordan and Bach (arXiv:2511.03685).
So with few rows the terms stay near zero.
"""

import torch
from torch import Tensor

from ..backend import to_numpy
from ..corrections import LOG_PROBABILITY_FLOOR, ClassTerms
from .lbfgs import minimise_convex

# With more classes than this the penalty keeps the mixing matrix near zero, and it would be most of a saved file.
_MAX_CLASSES_TO_MIX = 128
_TOLERANCE = 1e-5


def fit_class_terms(logs: Tensor, labels: Tensor) -> ClassTerms:
    logs, truth = logs.float(), labels[:, None]
    (rows, classes), x = logs.shape, logs.clamp_min(LOG_PROBABILITY_FLOOR)
    mixes = classes <= _MAX_CLASSES_TO_MIX
    # The terms are the rows of one matrix on the CPU: the scales, the biases, and the mixing matrix if there is one.
    ridge = torch.tensor([classes, classes, *[classes * (classes - 1)] * (classes * mixes)])[:, None] / rows
    free = torch.cat([torch.ones(2, classes), *([1 - torch.eye(classes)] if mixes else [])])

    def by_term(upstream: Tensor, inputs: Tensor) -> Tensor:
        """The mean over rows of `upstream` times the input of each term."""
        parts = [torch.linalg.vecdot(upstream, inputs, dim=0), upstream.sum(0)]
        return torch.vstack([*parts, inputs.T @ upstream] if mixes else parts).cpu() / rows

    # L-BFGS needs far fewer steps when each coordinate is scaled by the curvature along it.
    start = x.exp()
    unit = free / (by_term(start * (1 - start), x.square()) + 2 * ridge).sqrt()

    def build(terms: Tensor) -> ClassTerms:
        return ClassTerms(to_numpy(terms[0]), to_numpy(terms[1]), to_numpy(terms[2:]) if mixes else None)

    def evaluate(point: Tensor) -> tuple[float, Tensor]:
        terms = unit * point
        corrected = build(terms)(logs)
        of_truth = corrected.gather(1, truth)
        # The floor keeps the probabilities from being denormal, which would make the products very slow.
        residuals = corrected.clamp_min_(LOG_PROBABILITY_FLOOR).exp_().scatter_(1, truth, of_truth.expm1())
        value = (ridge * terms**2).sum().item() - of_truth.double().mean().item()
        return value, unit * (by_term(residuals, x) + 2 * ridge * terms)

    return build(unit * minimise_convex(evaluate, torch.zeros_like(unit), _TOLERANCE))
