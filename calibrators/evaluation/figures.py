"""The figures that the paper reports for one method on one split, and the ECE that chance alone would give."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..quality import auroc, fpr_at_95_tpr, losses, measure
from ..scores import SCORES, Scored, is_more_homogenous
from .results import HELD_OUT

_ROUNDING = 1e-9
_SIMULATED_LABELLINGS = 32


def split_figures(
    after: Mapping[str, Scored], before: Mapping[str, Scored], labels: Tensor
) -> dict[str, dict[str, float]]:
    """From each set's answers with and without calibration, the figures by set and then by name."""
    figures = {name: _entropy_figures(after[name], before[name]) for name in after}
    for name in after.keys() - {HELD_OUT}:
        for score, inside, outside in zip(SCORES, after[HELD_OUT].scores, after[name].scores, strict=True):
            figures[name] |= {
                f"{score}_auroc": auroc(inside, outside),
                f"{score}_fpr95": fpr_at_95_tpr(inside, outside),
            }

    probabilities = after[HELD_OUT].probabilities
    measured = {name: value for name, value in vars(measure(probabilities, labels)).items() if name != "reliability"}
    change = losses(probabilities, labels) - losses(before[HELD_OUT].probabilities, labels)
    figures[HELD_OUT] |= measured | {
        "ece_noise": noise_ece(probabilities.amax(-1)),
        "nll_change_error": change.std().item() / len(change) ** 0.5,
    }
    return figures


def noise_ece(confidence: Tensor, bins: int = 10) -> float:
    """The ECE that these rows would show on average if each were right with exactly the probability that it claims."""
    confidence = confidence.double().cpu()
    chances = torch.rand(len(confidence), _SIMULATED_LABELLINGS, generator=torch.Generator().manual_seed(0))
    surplus = (chances < confidence[:, None]).double() - confidence[:, None]
    its_bin = (confidence * bins).ceil().long().clamp(1, bins) - 1
    by_bin = surplus.new_zeros(bins, _SIMULATED_LABELLINGS).index_add_(0, its_bin, surplus)
    return by_bin.abs().sum(0).mean().item() / len(confidence)


def _entropy_figures(after: Scored, before: Scored) -> dict[str, float]:
    change = after.scores[0] - before.scores[0]
    return {
        "entropy_change": change.mean().item(),
        "entropy_fell": (change < -_ROUNDING).double().mean().item(),
        "homogenised": is_more_homogenous(after.probabilities, before.probabilities).double().mean().item(),
    }
