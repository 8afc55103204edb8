"""A bounded trust-region method for likelihoods that are costly to evaluate and have few parameters.

Near the optimum, the mean outer product of the rows' gradients is the Fisher information. So each evaluation also gives
a good estimate of the Hessian (Berndt, Hall, Hall and Hausman, 1974), which one BFGS update then corrects.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import lsq_linear

Vector: TypeAlias = NDArray[np.float64]

_MAX_EVALUATIONS = 200


class Quadratic(NamedTuple):
    """The objective near one point: its value, slope and curvature there."""

    value: float
    gradient: Vector
    information: Vector


def minimise(
    evaluate: Callable[[Vector], Quadratic], start: Vector, lower: Vector, upper: Vector, tolerance: float
) -> tuple[Vector, float]:
    """Descend until the next step is expected to gain less than `tolerance`. Parameters should be of order 1."""
    point = np.clip(start, lower, upper)
    here = evaluate(point)
    radius = 1.0
    hessian = here.information
    length = np.inf  # The length of the last step.
    for _ in range(_MAX_EVALUATIONS):
        step = _best_step(here.gradient, hessian, np.maximum(lower - point, -radius), np.minimum(upper - point, radius))
        promised = -float(here.gradient @ step + step @ hessian @ step / 2)
        if promised < tolerance:
            break
        # With one parameter this is the secant method, whose error is about the product of its last two steps.
        # Once that is small enough, the step can be taken without evaluating its result.
        if len(step) == 1 and promised * max(length, abs(step[0])) ** 2 < tolerance:
            return point + step, here.value - promised
        there = evaluate(point + step)
        kept = (here.value - there.value) / promised
        change = there.gradient - here.gradient
        if kept > 0:
            point, here = point + step, there
        hessian = _corrected(here.information, step, change)
        length = float(np.abs(step).max())
        radius = max(radius, 2 * length) if kept > 0.6 else radius if kept > 0.1 else length / 3
    return point, here.value


def _corrected(hessian: Vector, step: Vector, change: Vector) -> Vector:
    """Make `hessian` predict the gradient's change over the last step, unless the objective was barely convex."""
    expected = hessian @ step
    if not np.inf > step @ change > 0.05 * (step @ expected) > 0:
        return hessian
    return hessian - np.outer(expected, expected / (step @ expected)) + np.outer(change, change / (step @ change))


def _best_step(gradient: Vector, hessian: Vector, lower: Vector, upper: Vector) -> Vector:
    """The minimum of the quadratic model in a box."""
    hessian = hessian + (1e-10 * np.trace(hessian) + 1e-14) * np.eye(len(gradient))
    newton = np.linalg.solve(hessian, -gradient)
    if len(gradient) == 1 or np.all((lower <= newton) & (newton <= upper)):
        return np.clip(newton, lower, upper)

    root = np.linalg.cholesky(hessian / np.trace(hessian)).T
    step: Vector = lsq_linear(root, root @ newton, (lower, upper), method="bvls", tol=1e-14).x
    return np.clip(step, lower, upper)
