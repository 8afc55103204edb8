"""Run a plan over any number of images and passes, in chunks that bound memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..sampling.graph_split import Plan
from ..sampling.masks import Masks, join_windows


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, pixels: Tensor) -> Tensor:
        """From uint8 [N, H, W, channels] on the CPU to float32 logits [N, L, C] on the engine's device."""


@dataclass(frozen=True)
class Chunking:
    shared_images: int
    pass_images: int
    windows: Sequence[slice]

    @classmethod
    def within(cls, work: int, plan: Plan, masks: Masks) -> "Chunking":
        """No tensor has more than `work` elements, unless one pass of one image needs more."""
        rows = max(1, work // plan.pass_width)
        return cls(max(1, work // plan.shared_width), max(1, rows // masks.passes), masks.windows(rows))


@dataclass(frozen=True)
class Staged:
    """The plan's two stages, as any backend runs them."""

    name: str
    shared: Callable[[Tensor], Sequence[Tensor]]
    per_pass: Callable[..., Tensor]
    masks: Callable[[slice], Sequence[Tensor]]
    chunking: Chunking
    device: torch.device

    def __call__(self, pixels: Tensor) -> Tensor:
        logits = []
        for images in pixels.to(self.device).split(self.chunking.shared_images):
            starts = (each.split(self.chunking.pass_images) for each in self.shared(images))
            logits += [self._passes(start) for start in zip(*starts, strict=True)]
        return (logits[0] if len(logits) == 1 else torch.cat(logits)).float()

    def _passes(self, start: Sequence[Tensor]) -> Tensor:
        windows = self.chunking.windows
        parts = [self.per_pass(*start, *self.masks(window)).unflatten(0, (len(start[0]), -1)) for window in windows]
        return join_windows(parts, windows)


def eager(
    plan: Plan, masks: Masks, work: int, dtype: torch.dtype = torch.float32, channels_last: bool = True
) -> Staged:
    def window_masks(window: slice) -> list[Tensor]:
        return [masks.get(index, draw, window, dtype, channels_last) for index, draw in enumerate(plan.draws)]

    chunking = Chunking.within(work, plan, masks)
    return Staged("eager", plan.shared.forward, plan.per_pass.forward, window_masks, chunking, masks.device)
