"""Dropout masks that are stratified over the passes and fixed by the seed."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .masking import Draw

# Masks are stored as bytes. As factors they take four times the memory, so on a CPU only so many are cached that way.
_MAX_READY_UNITS = 2**26


def stratified_keep(passes: int, rate: float, units: int, random: np.random.Generator) -> NDArray[np.bool_]:
    """[passes, units]. Each pass is an exact dropout draw, but every unit is dropped in its fair share of passes.

    Give a unit one uniform draw from each of L equal slices of [0, 1), in random order, and drop it where the draw is
    below the rate. That is ⌊rate·L⌋ drops, one more by chance, in passes chosen at random, as drawn here.
    """
    drops_left = np.floor(rate * passes + random.random(units)).astype(np.float32)
    keep = np.empty((passes, units), np.bool_)
    for index in range(passes):
        np.greater_equal(random.random(units, np.float32) * (passes - index), drops_left, out=keep[index])
        drops_left -= ~keep[index]
    return keep


class Masks:
    """Every image gets the same L masks at a site, so its answer does not depend on its batch, call or replica.

    A single pass has dropout off, so its masks are all ones.
    """

    def __init__(self, passes: int, seed: int, device: torch.device) -> None:
        self.passes, self.seed, self.device = passes, seed, device
        self._keep: dict[tuple[int, Draw], Tensor] = {}
        self._ready: dict[tuple[int, Draw, torch.dtype], Tensor] = {}

    def get(
        self, index: int, draw: Draw, window: slice, dtype: torch.dtype = torch.float32, channels_last: bool = True
    ) -> Tensor:
        """The factors [passes in the window, *draw.shape] of the `index`-th site: 0, or 1 / (1 − rate)."""
        if self.passes == 1:
            return torch.ones(1, *[1] * len(draw.shape), dtype=dtype, device=self.device)
        key = index, draw, dtype
        layout = torch.channels_last if channels_last and len(draw.shape) == 3 else torch.contiguous_format
        if key in self._ready:  # The cache keeps the layout last asked for, so the chosen engine converts it once.
            self._ready[key] = self._ready[key].contiguous(memory_format=layout)
            return self._ready[key][window]
        if (index, draw) not in self._keep:
            keep = stratified_keep(
                self.passes, draw.rate, math.prod(draw.shape), np.random.default_rng([self.seed, index])
            )
            self._keep[index, draw] = torch.from_numpy(keep).view(-1, *draw.shape).to(self.device)
        kept = self._keep[index, draw]
        if self.device.type == "cpu" and kept.numel() + sum(map(Tensor.numel, self._ready.values())) > _MAX_READY_UNITS:
            return _factors(kept[window], draw, dtype, layout)
        self._ready[key] = _factors(kept, draw, dtype, layout)
        return self._ready[key][window]

    def windows(self, most: int) -> list[slice]:
        """Cover the passes with windows of one width, at most `most`. The last may overlap the one before it."""
        width = math.ceil(self.passes / math.ceil(self.passes / most))
        starts = (min(start, self.passes - width) for start in range(0, self.passes, width))
        return [slice(start, start + width) for start in starts]


def _factors(keep: Tensor, draw: Draw, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    return keep.to(dtype, memory_format=layout).mul_(1 / (1 - draw.rate) if draw.rate < 1 else 0)
