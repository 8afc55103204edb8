"""The network's own code on L copies of an image. Every plan is checked against it, and it runs those with no plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..sampling.features import FeatureTaps
from ..sampling.masking import Masking
from ..sampling.masks import Masks
from ..sampling.samples import Samples, join_images, join_passes
from ..sampling.tracing import Site

# The most input pixels in one call of the network. Seeded draws change with the windows, so this must stay fixed.
_WINDOW_PIXELS = 2**15


@dataclass(frozen=True)
class Plain:
    """Each image runs alone, and randomness that the masks do not replace is seeded, so that answers repeat."""

    network: FeatureTaps
    sites: Sequence[Site]
    masks: Masks
    batch_sizes: Sequence[int] = (1,)

    def __call__(self, pixels: Tensor) -> Samples:
        _, height, width, _ = pixels.shape
        return self.run(pixels, self.masks.windows(max(1, _WINDOW_PIXELS // (height * width))))

    def run(self, pixels: Tensor, windows: Sequence[slice]) -> Samples:
        images = pixels.to(self.masks.device)
        with self._other_randomness(on=self.masks.passes > 1):
            outputs = ([self._run_window(image, window) for window in windows] for image in images)
            return join_images([join_passes(each, windows, images=1) for each in outputs])

    def _run_window(self, image: Tensor, window: slice) -> Sequence[Tensor]:
        rows, device = window.stop - window.start, self.masks.device
        masking = Masking(rows, lambda index, draw: self.masks.get(index, draw, window))
        with torch.random.fork_rng([device] if device.type == "cuda" else []), masking:
            torch.manual_seed(self.masks.seed * 4099 + window.start)
            outputs: Sequence[Tensor] = self.network(image.expand(rows, -1, -1, -1))
        return outputs

    @contextmanager
    def _other_randomness(self, on: bool) -> Iterator[None]:
        """Masks cannot switch off such things as alpha dropout, so their modules leave training mode instead."""
        names = {site.module for site in self.sites if site.draw is None and not on}
        modules = self.network.classifier.network.named_modules() if names else ()
        switched = [module for name, module in modules if (name or "network") in names and module.training]
        for module in switched:
            module.training = False
        try:
            yield
        finally:
            for module in switched:
                module.training = True
