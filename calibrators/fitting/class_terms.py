"""Fit per-class terms to an approach's log-probabilities.

The ridge penalty on each group of terms grows with the size of the group and shrinks with the number of rows, as in the
structured matrix scaling of Berta, Holzmüller, Jordan and Bach (2025). So with few rows the terms stay near zero.
"""

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ..backend import to_numpy
from ..corrections import LOG_PROBABILITY_FLOOR, ClassTerms
from .optimiser import Vector

# With more classes than this the penalty keeps the mixing matrix near zero, and it would be most of a saved file.
_MAX_CLASSES_TO_MIX = 128
_TOLERANCE = 1e-5
_MAX_STEPS = 200


def fit_class_terms(logs: Tensor, labels: Tensor) -> ClassTerms:
    logs = logs.float()
    (rows, classes), x = logs.shape, logs.clamp_min(LOG_PROBABILITY_FLOOR)
    mixes = classes <= _MAX_CLASSES_TO_MIX
    # The terms are the rows of one matrix: the scales, the biases, and then the mixing matrix if there is one.
    ridge = np.array([classes, classes, *[classes * (classes - 1)] * (classes * mixes)])[:, None] / rows
    free = np.vstack([np.ones((2, classes)), 1 - np.eye(classes)] if mixes else [np.ones((2, classes))])

    def by_term(upstream: Tensor, inputs: Tensor) -> Vector:
        """The mean over rows of `upstream` times the input of each term."""
        parts = [(upstream * inputs).sum(0, keepdim=True), upstream.sum(0, keepdim=True)]
        return to_numpy(torch.cat([*parts, inputs.T @ upstream] if mixes else parts)).astype(np.float64) / rows

    # L-BFGS needs far fewer steps when each coordinate is scaled by the curvature along it.
    start = logs.exp()
    unit = free / np.sqrt(by_term(start * (1 - start), x.square()) + 2 * ridge)

    def build(point: Vector) -> ClassTerms:
        terms = (unit * point.reshape(unit.shape)).astype(np.float32)
        return ClassTerms(terms[0], terms[1], terms[2:] if mixes else None)

    def evaluate(point: Vector) -> tuple[float, Vector]:
        corrected, terms = build(point)(logs), unit * point.reshape(unit.shape)
        of_truth = corrected.gather(1, labels[:, None])
        residuals = corrected.clamp_min_(-60).exp_().scatter_(1, labels[:, None], of_truth.expm1())
        value = -of_truth.double().mean().item() + float((ridge * terms**2).sum())
        return value, (unit * (by_term(residuals, x) + 2 * ridge * terms)).ravel()

    options = {"ftol": _TOLERANCE, "maxiter": _MAX_STEPS}
    return build(minimize(evaluate, np.zeros(unit.size), jac=True, method="L-BFGS-B", options=options).x)
