"""The negative log-likelihood of the validation labels under a map, and its gradient for each row."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..approaches import Approach, Operand, operand_of
from ..chunks import in_chunks
from ..maps import Map

# A smaller float32 probability is close to underflow, so its logarithm has to be found the slow, exact way.
_SMALLEST_SAFE = 1e-30


class Objective:
    """The objective under one approach. It computes the operand once, and never copies the logits [N, L, C]."""

    def __init__(self, logits: Tensor, labels: Tensor, approach: Approach) -> None:
        def operand(chunk: Tensor) -> Operand[Tensor]:
            return operand_of(_log_mean_softmax(chunk) if approach is Approach.EQUIVALENT_LOGIT else chunk, approach)

        if approach is Approach.DIRECT or logits.shape[1] == 1:
            self.operand = operand(logits)
        else:
            (x,) = in_chunks(lambda rows: [operand(logits[rows]).x], logits)
            self.operand = Operand(x, logits if approach is Approach.LOCATION_SHIFT else None)
        self.labels = labels

    def __call__(self, map_: Map) -> tuple[float, NDArray[np.float64]]:
        """The mean negative log-likelihood, and the gradient of each row's term: [N, parameters]."""
        x, moved = self.operand.x, self.operand.moved

        def terms(rows: slice) -> tuple[Tensor, Tensor]:
            return _terms(map_, Operand(x[rows], None if moved is None else moved[rows]), self.labels[rows])

        losses, gradients = in_chunks(terms, x if moved is None else moved)
        return losses.double().mean().item(), gradients.double().cpu().numpy()


def _log_mean_softmax(logits: Tensor) -> Tensor:
    """[N, 1, C], up to a constant in each row. This is cheaper than `scores.average`, since it stays in float32."""
    if logits.shape[1] == 1:
        return logits
    # The direct way halves the work on a CPU. On a GPU, checking that it is safe would cost more than it saves.
    if logits.is_cpu and (total := logits.softmax(-1).sum(1, keepdim=True)).min() > _SMALLEST_SAFE:
        return total.log_()
    return torch.logsumexp(logits.log_softmax(-1), 1, keepdim=True)


def _terms(map_: Map, operand: Operand[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
    g = map_(operand.x)
    logits = operand.recalibrated(g)
    passes = logits.shape[1]
    truth = labels.view(-1, 1, 1).expand(-1, passes, 1)
    probabilities = logits.softmax(-1)
    of_truth = probabilities.gather(-1, truth)
    safe = of_truth.min() > _SMALLEST_SAFE
    log_of_truth = of_truth.log() if safe else logits.log_softmax(-1).gather(-1, truth)
    residuals = probabilities.scatter_(-1, truth, of_truth - 1)
    if passes == 1:
        return -log_of_truth.flatten(), map_.gradient(operand.x, g, residuals).squeeze(1)

    # Each pass's gradient is weighted by that pass's share of the true class's probability.
    log_of_truth = log_of_truth.squeeze(-1)
    shares = log_of_truth.softmax(1).unsqueeze(1)
    if operand.moved is None:
        gradient = shares @ map_.gradient(operand.x, g, residuals)
    else:
        gradient = map_.gradient(operand.x, g, shares @ residuals)
    return math.log(passes) - log_of_truth.logsumexp(1), gradient.squeeze(1)
