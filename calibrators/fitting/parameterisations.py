"""How the optimiser searches each kind of map: coordinates of order 1, a start and bounds, all taken from the data.

Logits come at any scale and offset, and several optima lie at infinity. The bounds keep parameters finite and the map
smooth, at a cost in likelihood far below its sampling noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..maps import Map, Shifted, Softplus, Spline, Temperature
from .optimiser import Vector

# Bounds on a/T. At the gentlest the map is a straight line. The sharpest knee spans about one recalibrated logit.
_GENTLEST, _SHARPEST = 0.005, 2.0
_SPLINE_QUANTILES = (0.02, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85)
_SPLINE_STIFFNESS = 10.0
_SHIFT_STIFFNESS = 1.0


@dataclass(frozen=True)
class Search:
    """A box of coordinates to search, and how a point in it becomes a map."""

    start: Vector
    lower: Vector
    upper: Vector
    build: Callable[[Vector], Map]
    jacobian: Callable[[Vector], Vector]
    """The derivatives of the map's parameters by the coordinates, at a point."""
    prior: Vector | None = None
    """The precision matrix of a normal prior on the coordinates. The more rows there are, the less it matters."""


def temperature_search(guess: float) -> Search:
    """The coordinate is log(T / guess)."""

    def build(point: Vector) -> Temperature:
        return Temperature(guess * math.exp(point[0]))

    reach = np.array([math.log(1e3)])
    return Search(np.zeros(1), -reach, reach, build, lambda point: np.array([[build(point).t]]))


def softplus_search(t: float, centre: float, c: float | None, start: Softplus) -> Search:
    """Search with `c` fixed, or free if it is None. `centre` is a typical logit of a true class.

    In terms of a, b and c the likelihood is a long curved valley. It is nearly straight in these three coordinates:
    how fast the slope falls (a/T), the log-odds of the centre's slope as a share of c, and the log of that slope.
    """
    free = 3 if c is None else 2
    flattest = -7 + min(0, math.log(t / (c or t)))

    def build(point: Vector) -> Softplus:
        a, odds = t * float(point[0]), float(point[1])
        return Softplus(a, centre + odds / a, c or t * math.exp(point[2]) / _sigmoid(odds))

    def jacobian(point: Vector) -> Vector:
        g, odds = build(point), point[1]
        by_c = [0, 0, 0] if c else [0, -g.c * _sigmoid(-odds), g.c]
        return np.array([[t, 0, 0], [-odds * t / g.a**2, 1 / g.a, 0], by_c])[:, :free]

    odds = float(np.clip(start.a * (start.b - centre), flattest, 100))
    point = np.array([start.a / t, odds, math.log(start.c * _sigmoid(odds) / t)])
    lower, upper = np.array([_GENTLEST, flattest, -5]), np.array([_SHARPEST, 100, 5])
    return Search(point[:free], lower[:free], upper[:free], build, jacobian)


def straight_softplus(t: float, largest: float) -> Softplus:
    """The softplus that is temperature scaling, to float32's precision, on logits up to `largest`."""
    return Softplus(t, largest + 20 / t, t)


def shift_search(inner: Search, t: float, x: Tensor) -> Search:
    """Add the weights w, from 0, to a softplus search. A step of 1 moves rows by about one recalibrated logit."""
    size, classes = len(inner.start), x.shape[-1]
    unit = 1 / (t * x.square().mean().sqrt().item())

    def build(point: Vector) -> Shifted:
        softplus = inner.build(point[:size])
        assert isinstance(softplus, Softplus)
        return Shifted(softplus, tuple((unit * point[size:]).tolist()))

    def jacobian(point: Vector) -> Vector:
        own = inner.jacobian(point[:size])
        return np.block([[own, np.zeros((len(own), classes))], [np.zeros((classes, size)), unit * np.eye(classes)]])

    def padded(vector: Vector, value: float) -> Vector:
        return np.concatenate([vector, np.full(classes, value)])

    prior = np.diag(padded(np.zeros(size), _SHIFT_STIFFNESS * classes))
    return Search(padded(inner.start, 0), padded(inner.lower, -10), padded(inner.upper, 10), build, jacobian, prior)


def spline_search(t: float, of_truth: Tensor) -> Search:
    """The coordinates are the slopes divided by T. The prior pulls neighbouring slopes together, and so towards `ts`.

    The knots are quantiles of the true classes' logits. Quantiles of all logits would mostly fall among classes that
    have almost no probability.
    """
    knots = tuple(torch.quantile(of_truth, of_truth.new_tensor(_SPLINE_QUANTILES)).unique().tolist())
    ones, cap = np.ones(len(knots) + 1), max(1.0, t)
    differences = np.diff(np.eye(len(ones)), axis=0)
    return Search(
        start=ones,
        lower=0.01 * ones,
        upper=cap / t * ones,
        build=lambda point: Spline(knots, tuple(np.minimum(t * point, cap).tolist())),
        jacobian=lambda _: t * np.eye(len(ones)),
        prior=_SPLINE_STIFFNESS * differences.T @ differences,
    )


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x))
