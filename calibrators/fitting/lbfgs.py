"""L-BFGS for smooth convex objectives with too many parameters to keep a Hessian.

SciPy's version wakes OpenBLAS's threads, which then compete with torch's and make a fit three times slower. Torch's own
imports its compiler, which takes longer than the whole fit.
"""

from collections import deque
from collections.abc import Callable

from torch import Tensor

_MEMORY = 10
_MAX_EVALUATIONS = 200


def minimise_convex(evaluate: Callable[[Tensor], tuple[float, Tensor]], start: Tensor, tolerance: float) -> Tensor:
    """Descend until the next step is expected to gain less than `tolerance`. Curvatures should be of order 1.

    `evaluate` returns the value and the gradient at a point.
    """
    point, (value, gradient) = start, evaluate(start)
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MEMORY)
    step = -gradient
    for _ in range(_MAX_EVALUATIONS):
        if (slope := _dot(gradient, step)) > -2 * tolerance:
            break
        new_value, new_gradient = evaluate(point + step)
        if _dot(step, new_gradient - gradient) > 0:
            history.append((step, new_gradient - gradient))
        if new_value < value + 1e-4 * slope:
            point, value, gradient = point + step, new_value, new_gradient
            step = -_times_inverse_hessian(gradient, history)
        else:
            step = step / 3
    return point


def _times_inverse_hessian(vector: Tensor, history: deque[tuple[Tensor, Tensor]]) -> Tensor:
    """The two-loop recursion, from the latest steps and the changes of gradient that they caused."""
    weights = []
    for step, change in reversed(history):
        weights.append(_dot(step, vector) / _dot(step, change))
        vector = vector - weights[-1] * change
    if history:
        step, change = history[-1]
        vector = vector * (_dot(step, change) / _dot(change, change))
    for (step, change), weight in zip(history, reversed(weights), strict=True):
        vector = vector + (weight - _dot(change, vector) / _dot(step, change)) * step
    return vector


def _dot(first: Tensor, second: Tensor) -> float:
    return first.flatten().dot(second.flatten()).item()
