"""Run a plan's two stages over any number of images and passes, in chunks that bound memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..sampling.graph_split import Plan
from ..sampling.masks import Masks
from ..sampling.samples import Samples, join_images, join_passes


@dataclass(frozen=True)
class Chunking:
    """How many images each stage takes at once, and which passes run together."""

    shared_images: int
    pass_images: int
    windows: Sequence[slice]

    @classmethod
    def within(cls, max_elements: int, plan: Plan, masks: Masks) -> "Chunking":
        """No tensor has more than `max_elements`, unless one pass of one image needs more."""
        rows = max(1, max_elements // plan.pass_width)
        return cls(max(1, max_elements // plan.shared_width), max(1, rows // masks.passes), masks.windows(rows))


@dataclass(frozen=True)
class Staged:
    shared: Callable[[Tensor], Sequence[Tensor]]
    per_pass: Callable[..., Sequence[Tensor]]
    masks: Callable[[slice], Sequence[Tensor]]
    """Every site's masks for a window of passes."""
    chunking: Chunking
    device: torch.device
    batch_sizes: Sequence[int] = (1,)

    def __call__(self, pixels: Tensor) -> Samples:
        parts = []
        for images in pixels.to(self.device).split(self.chunking.shared_images):
            starts = (each.split(self.chunking.pass_images) for each in self.shared(images))
            parts += [self._run_passes(start) for start in zip(*starts, strict=True)]
        return join_images(parts)

    def _run_passes(self, start: Sequence[Tensor]) -> Samples:
        windows = self.chunking.windows
        return join_passes([self.per_pass(*start, *self.masks(window)) for window in windows], windows, len(start[0]))


def eager(
    plan: Plan, masks: Masks, max_elements: int, dtype: torch.dtype = torch.float32, channels_last: bool = True
) -> Staged:
    """The engine that runs the plan on PyTorch's own kernels. The faster engines are made from it."""

    def window_masks(window: slice) -> list[Tensor]:
        return [masks.get(index, draw, window, dtype, channels_last) for index, draw in enumerate(plan.draws)]

    chunking = Chunking.within(max_elements, plan, masks)
    return Staged(plan.shared.forward, plan.per_pass.forward, window_masks, chunking, masks.device)
