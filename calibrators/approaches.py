"""The paper's three ways to combine a map g with the logits z₁ … z_L of L dropout passes.

Each approach chooses the logits x that the map acts on. The probabilities are then the mean over the passes of
softmax(g(x)), or under approach 2 of softmax(z_l − x + g(x)).
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Generic

from .backend import A, namespace


class Approach(IntEnum):
    DIRECT = 1
    LOCATION_SHIFT = 2
    EQUIVALENT_LOGIT = 3


@dataclass(frozen=True)
class Operand(Generic[A]):
    x: A
    """The logits that the map acts on: [N, L, C] or [N, 1, C]."""
    moved: A | None = None
    """Under approach 2, the passes [N, L, C]. Each is moved by as much as the map moves x."""

    def recalibrated(self, g: A) -> A:
        """The logits of the recalibrated passes, given g(x)."""
        return g if self.moved is None else self.moved + (g - self.x)


def operand_of(logits: A, approach: Approach) -> Operand[A]:
    """For approaches 1 and 2, give the passes. For approach 3, give the log of their mean softmax, as one pass."""
    xp = namespace(logits)
    if approach is Approach.EQUIVALENT_LOGIT:
        return Operand(logits - xp.mean(logits, axis=-1, keepdims=True))
    if approach is Approach.LOCATION_SHIFT and logits.shape[1] > 1:
        return Operand(xp.mean(logits, axis=1, keepdims=True), logits)
    return Operand(logits)
