"""Recalibrated probabilities and the uncertainty scores that come from them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .approaches import OPERANDS, Approach
from .chunks import in_chunks
from .maps import Map

SCORES = ("entropy", "variation_ratio", "mutual_information")


class Scored(NamedTuple):
    probabilities: Tensor
    """[N, C]"""
    scores: Tensor
    """[3, N], in the order of `SCORES`."""


def recalibrate(logits: Tensor, map_: Map, approach: Approach) -> Scored:
    """From logits [N, L, C] of any float type. Works in float64, where a saturating map still keeps classes apart."""
    probabilities, scores = in_chunks(lambda rows: _recalibrate(logits[rows].double(), map_, approach), logits)
    return Scored(probabilities, scores.T.contiguous())


def entropy(probabilities: Tensor) -> Tensor:
    """In nats, over the last axis, with 0·log 0 = 0."""
    logs = probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log_()
    return logs.mul_(probabilities).sum(-1).abs_()


def is_more_homogenous(after: Tensor, before: Tensor, tolerance: float = 1e-12) -> Tensor:
    """The paper's Definition 1, for each pair of probability vectors along the last axis.

    There is a cut-off such that no class at or below it loses probability, every class above it does, and the classes
    above stay ahead of the rest. `tolerance` forgives rounding in each comparison.
    """
    before, order = before.sort(-1)
    after = after.gather(-1, order)

    def above(values: Tensor, fill: float) -> Tensor:
        """For each cut-off, the least of the values above it."""
        least = values.flip(-1).cummin(-1).values.flip(-1)
        return torch.cat([least[..., 1:], torch.full_like(least[..., :1], fill)], -1)

    is_cut_off = before < above(before, torch.inf)
    lower_gain = (after - before).cummin(-1).values >= -tolerance
    upper_lose = above(before - after, torch.inf) > -tolerance
    stay_ahead = after.cummax(-1).values < above(after, torch.inf) + tolerance
    return (is_cut_off & lower_gain & upper_lose & stay_ahead).any(-1)


def _recalibrate(logits: Tensor, map_: Map, approach: Approach) -> tuple[Tensor, Tensor]:
    operand = OPERANDS[approach](logits)
    passes = operand.recalibrated(map_(operand.x)).softmax(-1)
    probabilities = passes.mean(1)
    total = entropy(probabilities)
    if approach is Approach.EQUIVALENT_LOGIT:  # It has no recalibrated passes, so the raw ones disagree in their stead.
        passes = logits.softmax(-1)
        disagreement = entropy(passes.mean(1)) - entropy(passes).mean(1)
    else:
        disagreement = total - entropy(passes).mean(1)
    return probabilities, torch.stack([total, 1 - probabilities.amax(-1), disagreement.clamp_min(0)], 1)
