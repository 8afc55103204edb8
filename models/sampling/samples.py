"""What the sampler returns."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Samples(NamedTuple):
    logits: Tensor
    """float32 [N, L, C]"""
    features: Tensor
    """float32 [N, D]: the early features and then the last ones, averaged over the passes."""


def join_passes(outputs: Sequence[Sequence[Tensor]], windows: Sequence[slice], images: int) -> Samples:
    """Combine the logits, early features and last features that each window of passes gave.

    Each tensor has W adjacent rows for an image, or just one where no dropout reaches it.
    """

    def join(parts: Sequence[Tensor]) -> Tensor:
        *first, last = (part.float().reshape(images, -1, part.shape[-1]) for part in parts)
        if not first:
            return last
        repeated = windows[-2].stop - windows[-1].start  # The last window may overlap the one before it.
        return torch.cat([*first, last[:, repeated:]], 1)

    logits, early, last = map(join, zip(*outputs, strict=True))
    return Samples(logits, torch.cat([early.mean(1), last.mean(1)], 1))


def join_images(parts: Sequence[Samples]) -> Samples:
    return parts[0] if len(parts) == 1 else Samples(*map(torch.cat, zip(*parts, strict=True)))
