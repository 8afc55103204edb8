"""Average the dropout passes, and score how uncertain the result is."""

import math
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from .backend import A, in_float64, log_softmax, log_sum_exp, namespace, row_max

SCORES = ("entropy", "variation_ratio", "mutual_information")


class Averaged(NamedTuple, Generic[A]):
    """The mean softmax of each row's passes, in float64."""

    log_probabilities: A
    """[N, C]"""
    mutual_information: A
    """[N]: the entropy of the mean less the mean entropy of the passes."""


class Scored(NamedTuple):
    probabilities: Tensor
    """[N, C]"""
    scores: Tensor
    """[3, N], in the order of `SCORES`."""


def average(logits: A) -> Averaged[A]:
    """Average the softmaxes of logits [N, L, C], with one exponential for each logit and no logarithm.

    The exponentials have the float type of the logits.
    """
    xp, passes = namespace(logits), logits.shape[1]
    if passes == 1:
        logs = log_softmax(in_float64(logits[:, 0]))
        return Averaged(logs, xp.zeros_like(logs[:, 0]))
    shifted = logits - row_max(logits)
    weights = xp.exp(shifted)
    totals = weights.sum(-1)
    entropies = xp.log(totals) - xp.linalg.vecdot(weights, shifted) / totals
    # A matrix product would wake the threads of NumPy's BLAS, which compete with those that share out the chunks.
    mean = in_float64(xp.einsum("nl,nlc->nc", 1 / passes / totals, weights))
    # Close to underflow a probability loses its precision, and its logarithm has to be found the slow, exact way.
    if mean.min() > 1e8 * xp.finfo(logits.dtype).tiny:
        logs = xp.log(mean)
    else:
        logs = in_float64(log_sum_exp(log_softmax(shifted), axis=1)[:, 0]) - math.log(passes)
    disagreement = -xp.linalg.vecdot(mean, logs) - entropies.sum(1) / passes
    return Averaged(logs, disagreement.clip(min=0))


def take(averaged: Averaged[A], rows: Any) -> Averaged[A]:
    return Averaged(averaged.log_probabilities[rows], averaged.mutual_information[rows])


def probabilities_and_scores(averaged: Averaged[A]) -> tuple[A, A, A, A]:
    """The probabilities [N, C], followed by each of `SCORES` [N]."""
    logs, mutual_information = averaged
    xp = namespace(logs)
    probabilities = xp.exp(logs)
    nats = abs(xp.linalg.vecdot(probabilities, logs))
    return probabilities, nats, abs(1 - row_max(probabilities)[:, 0]), mutual_information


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
