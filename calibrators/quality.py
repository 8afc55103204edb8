"""Measure how well probabilities match labels, and how well a score finds out-of-distribution (OOD) rows."""

from dataclasses import dataclass

import torch
from pydantic import FiniteFloat
from torch import Tensor


@dataclass(frozen=True)
class Bin:
    """One bar of a reliability diagram."""

    upper: FiniteFloat
    rows: int
    confidence: FiniteFloat
    accuracy: FiniteFloat


@dataclass(frozen=True)
class Figures:
    nll: FiniteFloat
    brier: FiniteFloat
    accuracy: FiniteFloat
    ece: FiniteFloat
    overconfidence: FiniteFloat
    underconfidence: FiniteFloat
    mcs: FiniteFloat
    reliability: tuple[Bin, ...]


def measure(probabilities: Tensor, labels: Tensor, bins: int = 10) -> Figures:
    probabilities, labels = probabilities.double().cpu(), labels.cpu()
    confidence, predicted = probabilities.max(-1)
    diagram = reliability(confidence, predicted == labels, bins)
    gaps = [each.rows / len(labels) * (each.confidence - each.accuracy) for each in diagram]
    of_truth = probabilities.gather(1, labels[:, None]).squeeze(1)
    return Figures(
        nll=losses(probabilities, labels).mean().item(),
        brier=(probabilities.square().sum(-1) - 2 * of_truth + 1).mean().item(),
        accuracy=(predicted == labels).double().mean().item(),
        ece=sum(map(abs, gaps)),
        overconfidence=sum(max(gap, 0.0) for gap in gaps),
        underconfidence=sum(max(-gap, 0.0) for gap in gaps),
        mcs=sum(gaps),
        reliability=diagram,
    )


def reliability(confidence: Tensor, correct: Tensor, bins: int = 10) -> tuple[Bin, ...]:
    """The bins of a reliability diagram that hold any rows. Bins are equally wide, and include their upper edge."""
    edges = torch.arange(1, bins + 1, dtype=torch.float64) / bins
    index = torch.bucketize(confidence, edges[:-1])
    rows = torch.bincount(index, minlength=bins)
    means = [(torch.bincount(index, values.double(), bins) / rows).tolist() for values in (confidence, correct)]
    return tuple(Bin(*column) for column in zip(edges.tolist(), rows.tolist(), *means, strict=True) if column[1])


def losses(probabilities: Tensor, labels: Tensor) -> Tensor:
    """Each row's negative log-likelihood, capped where the probability has underflowed."""
    of_truth = probabilities.gather(1, labels[:, None]).squeeze(1)
    return -of_truth.clamp_min(torch.finfo(of_truth.dtype).tiny).log()


def auroc(inside: Tensor, outside: Tensor) -> float:
    """The chance that an OOD row scores above an in-distribution one, a tie counting half."""
    inside, outside = inside.sort().values, outside.contiguous()
    below = torch.searchsorted(inside, outside) + torch.searchsorted(inside, outside, right=True)
    return below.double().mean().item() / (2 * len(inside))


def fpr_at_95_tpr(inside: Tensor, outside: Tensor) -> float:
    """The share of in-distribution rows flagged by the highest threshold that flags 95% of the OOD rows."""
    threshold = outside.sort().values[len(outside) // 20]
    return (inside >= threshold).double().mean().item()
