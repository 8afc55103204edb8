"""The paper's three ways to put a map g through L dropout passes z₁ … z_L.

Each picks the logits x that g acts on. The probabilities are then the mean over passes of softmax(g(x)), or, where the
passes are moved along with x, of softmax(z_l − x + g(x)).
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

# Below this a float32 softmax has begun to underflow, and its logarithm must be taken the slow, exact way.
SMALLEST_SAFE_PROBABILITY = 1e-30


class Approach(IntEnum):
    DIRECT = 1
    LOCATION_SHIFT = 2
    EQUIVALENT_LOGIT = 3


class Operand(NamedTuple):
    x: Tensor
    """What the map acts on: [N, L, C] or [N, 1, C]."""
    moved: Tensor | None = None
    """The passes that move along with x."""

    def recalibrated(self, g: Tensor) -> Tensor:
        """The logits of the recalibrated passes, given g(x)."""
        return g if self.moved is None else self.moved + (g - self.x)


def direct(logits: Tensor) -> Operand:
    return Operand(logits)


def location_shift(logits: Tensor) -> Operand:
    if logits.shape[1] == 1:
        return Operand(logits)
    return Operand(logits.mean(1, keepdim=True), logits)


def equivalent_logit(logits: Tensor) -> Operand:
    h = logits if logits.shape[1] == 1 else _log_mean_softmax(logits)
    return Operand(h - h.mean(-1, keepdim=True))


OPERANDS: dict[Approach, Callable[[Tensor], Operand]] = {
    Approach.DIRECT: direct,
    Approach.LOCATION_SHIFT: location_shift,
    Approach.EQUIVALENT_LOGIT: equivalent_logit,
}


def _log_mean_softmax(logits: Tensor) -> Tensor:
    """Up to a constant. The quick way halves the work on a CPU; on a GPU, asking whether it is safe costs more."""
    if logits.is_cpu and (total := logits.softmax(-1).sum(1, keepdim=True)).min() > SMALLEST_SAFE_PROBABILITY:
        return total.log_()
    return torch.logsumexp(logits.log_softmax(-1), 1, keepdim=True)
