"""Validation cross-entropy of a map under one approach, and each row's gradient of it."""

import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..approaches import OPERANDS, SMALLEST_SAFE_PROBABILITY, Approach, Operand
from ..chunks import in_chunks
from ..maps import Map


class Objective:
    """Holds float32 logits [N, L, C] by reference, and whatever the approach can work out ahead of any map."""

    def __init__(self, logits: Tensor, labels: Tensor, approach: Approach) -> None:
        operand = OPERANDS[approach]
        if approach is Approach.DIRECT or logits.shape[1] == 1:
            self.operand = operand(logits)
        else:
            (x,) = in_chunks(lambda rows: [operand(logits[rows]).x], logits)
            self.operand = Operand(x, logits if approach is Approach.LOCATION_SHIFT else None)
        self.labels = labels

    def __call__(self, map_: Map) -> tuple[float, NDArray[np.float64]]:
        """The mean negative log-likelihood, and the gradients [N, parameters] of its terms."""
        x, moved = self.operand

        def terms(rows: slice) -> tuple[Tensor, Tensor]:
            return _terms(map_, Operand(x[rows], None if moved is None else moved[rows]), self.labels[rows])

        losses, gradients = in_chunks(terms, x if moved is None else moved)
        return losses.double().mean().item(), gradients.double().cpu().numpy()


def _terms(map_: Map, operand: Operand, labels: Tensor) -> tuple[Tensor, Tensor]:
    g = map_(operand.x)
    logits = operand.recalibrated(g)
    passes = logits.shape[1]
    truth = labels.view(-1, 1, 1).expand(-1, passes, 1)
    probabilities = logits.softmax(-1)
    of_truth = probabilities.gather(-1, truth)
    safe = of_truth.min() > SMALLEST_SAFE_PROBABILITY
    log_of_truth = of_truth.log() if safe else logits.log_softmax(-1).gather(-1, truth)
    residuals = probabilities.scatter_(-1, truth, of_truth - 1)
    if passes == 1:
        return -log_of_truth.flatten(), map_.gradient(operand.x, g, residuals).squeeze(1)

    # A pass pulls on the map as hard as it contributes to the probability of the true class.
    log_of_truth = log_of_truth.squeeze(-1)
    shares = log_of_truth.softmax(1).unsqueeze(1)
    if operand.moved is None:
        gradient = shares @ map_.gradient(operand.x, g, residuals)
    else:
        gradient = map_.gradient(operand.x, g, shares @ residuals)
    return math.log(passes) - log_of_truth.logsumexp(1), gradient.squeeze(1)
