"""Refuse validation data that cannot give a useful fit. Both checks take centred logits [N, C]."""

import math

import torch
from torch import Tensor

from ..errors import DataError

MIN_ROWS_TO_FIT = 30

# Shuffled labels get this many standard errors above chance about once in 4,000 tries.
_STANDARD_ERRORS = 3.5


def check_fittable(logits: Tensor, labels: Tensor) -> None:
    """Refuse rows on which the likelihood has no finite optimum."""
    if len(labels) < MIN_ROWS_TO_FIT:
        raise DataError(
            f"{len(labels)} rows are too few to fit: it takes at least {MIN_ROWS_TO_FIT}, and a good fit about 1,000"
        )
    if logits[0].equal(logits[1]) and (logits == logits[0]).all():
        raise DataError("every row has the same logits, so they say nothing about the labels")
    if _accuracy(logits, labels) == 1:
        raise DataError(
            "every row is classified correctly, so the best temperature is infinite; fit on held-out images, not "
            "training ones, and on enough of them to include mistakes"
        )
    if labels.min() == labels.max():
        raise DataError(f"every label is {int(labels[0])}; a calibration needs rows from several classes")


def check_related(logits: Tensor, labels: Tensor) -> None:
    """Refuse labels that could as well have been shuffled."""
    accuracy, chance = _accuracy(logits, labels), 1 / logits.shape[1]
    if accuracy < chance + 0.02 or not (_is_plainly_related(logits, labels) or _is_related_by_rank(logits, labels)):
        raise DataError(
            f"the labels look unrelated or opposed to the logits: accuracy is {accuracy:.1%}, and chance is "
            f"{chance:.1%}. Check that rows and labels are in one order, and that classes are numbered as the "
            f"model numbers them" + (" (no label is 0: they look 1-based)" if labels.min() == 1 else "")
        )


def _is_plainly_related(logits: Tensor, labels: Tensor) -> bool:
    """A quick test that settles most cases. With shuffled labels, a true class's logit is on average its mean logit."""
    excess = _of_truth(logits, labels) - logits.mean(0)[labels]
    return (excess.mean() / excess.std()).item() * math.sqrt(len(labels)) >= _STANDARD_ERRORS


def _is_related_by_rank(logits: Tensor, labels: Tensor) -> bool:
    """A permutation test on each logit's rank within its class, which still has power when one class is nearly all.

    The variance over all shuffles is exact (Hoeffding, 1951). Ranks keep a few extreme logits from deciding the test.
    """
    rows, classes = logits.shape
    columns = logits.T.contiguous()
    ordered = columns.sort().values
    ranks = (torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)).T / rows - 1
    shares = labels.bincount(minlength=classes) / rows
    ranks -= (ranks @ shares)[:, None]
    variance = (ranks.square() @ shares).sum().item() * rows / (rows - 1)
    return _of_truth(ranks, labels).sum().item() > _STANDARD_ERRORS * math.sqrt(variance)


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return (_of_truth(logits, labels) == logits.amax(1)).double().mean().item()


def _of_truth(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(1, labels[:, None]).squeeze(1)
