"""Fit a temperature for each image to an approach's log-probabilities."""

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from ..backend import to_numpy
from ..chunks import in_chunks
from ..corrections import MAX_LOG_FACTOR, ImageTemperature, pieces, top_log_odds
from .optimiser import Quadratic, Vector, minimise

# The loss is the NLL plus this many times the log-loss of the claim "the top class is right". That claim is what the
# confidence and the ECE are about. The NLL alone is mostly about the classes further down.
TOP_CLASS_WEIGHT = 15.0
# The precision of a normal prior on each standardised slope and on the bias: each is expected to be about 0.01.
_STIFFNESS = 10_000.0
# The pieces hold equally many rows. They stop short of the last few at each end, where too little is known.
_KNOT_QUANTILES = np.linspace(0.005, 0.995, 13)
_TOLERANCE = 3e-4


def fit_image_temperature(logs: Tensor, labels: Tensor) -> ImageTemperature:
    odds = to_numpy(top_log_odds(logs))
    knots = np.quantile(odds, _KNOT_QUANTILES).astype(np.float32)
    clipped = pieces(odds, knots)
    mean, spread = clipped.mean(0), clipped.std(0) + 1e-3
    # The products are torch's, because NumPy's would wake a second pool of threads to compete with torch's own.
    design = torch.from_numpy(np.column_stack([(clipped - mean) / spread, np.ones(len(odds))]))
    loss, prior = _Loss(logs, labels), _STIFFNESS / len(odds)

    def evaluate(point: Vector) -> Quadratic:
        log_factor = (design @ torch.from_numpy(point)).clamp(-MAX_LOG_FACTOR, MAX_LOG_FACTOR)
        value, slope, curvature = (torch.from_numpy(each / len(odds)) for each in loss(log_factor.numpy()))
        return Quadratic(
            value.sum().item() + prior * float(point @ point) / 2,
            (slope @ design).numpy() + prior * point,
            (design.T * curvature @ design).numpy() + prior * np.eye(len(point)),
        )

    reach = np.full(design.shape[1], MAX_LOG_FACTOR)
    point, _ = minimise(evaluate, 0 * reach, -reach, reach, _TOLERANCE)
    slopes = (point[:-1] / spread).astype(np.float32)
    return ImageTemperature(knots, slopes, bias=float(point[-1] - slopes @ mean))


class _Loss:
    """Each row's loss as a function of the log of its factor, with its derivative and its Fisher information.

    All three follow from the log-odds of the top class and from the mean and variance of the other classes' values.
    """

    def __init__(self, logs: Tensor, labels: Tensor) -> None:
        best, top = logs.topk(2)
        # Measured from the second class, so the exponentials are at most 1.
        self._others = (logs - best[:, 1:]).float()
        self._top = top[:, :1]
        self._gap = to_numpy(best[:, 0] - best[:, 1])
        self._deficit = to_numpy(best[:, 0] - logs.gather(1, labels[:, None])[:, 0])
        self._right = to_numpy(top[:, 0] == labels)

    def __call__(self, log_factor: Vector) -> tuple[Vector, Vector, Vector]:
        factor = np.exp(log_factor)
        log_total, mean, variance = self._moments(factor)
        odds, odds_slope = factor * self._gap - log_total, factor * (self._gap - mean)
        confidence, top_loss = expit(odds), np.logaddexp(0, -odds)
        nll = top_loss + factor * self._deficit
        nll_slope = factor * self._deficit - (1 - confidence) * odds_slope
        claim = top_loss + odds * ~self._right
        claim_information = confidence * (1 - confidence) * odds_slope**2
        return (
            nll + TOP_CLASS_WEIGHT * claim,
            nll_slope + TOP_CLASS_WEIGHT * (confidence - self._right) * odds_slope,
            (1 + TOP_CLASS_WEIGHT) * claim_information + (1 - confidence) * factor**2 * variance,
        )

    def _moments(self, factor: Vector) -> list[Vector]:
        """Over all but the top class: the log of the total weight, and the weighted mean and variance."""
        factors = self._others.new_tensor(factor)[:, None]

        def moments(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            x = self._others[rows]
            # Weights below exp(-60) do not matter, and denormal ones are slow.
            weights = (x * factors[rows]).clamp_(-60, 0).exp_().scatter_(1, self._top[rows], 0)
            total = weights.sum(1)
            mean = weights.mul_(x).sum(1) / total
            return total.log(), mean, (torch.linalg.vecdot(weights, x) / total - mean**2).clamp_min(0)

        return [to_numpy(each).astype(np.float64) for each in in_chunks(moments, self._others)]
