"""The network's own code on L copies of an image: what every plan is checked against, and the path for the rest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..loading.classifier import Classifier
from ..sampling.dropout import Masking
from ..sampling.masks import Masks, join_windows


@dataclass(frozen=True)
class Plain:
    classifier: Classifier
    masks: Masks
    dropout: bool
    name: str = "plain"

    def __call__(self, pixels: Tensor) -> Tensor:
        # Seeded draws change with the windows, so the input size alone decides them.
        windows = self.masks.windows(max(1, 2**15 // self.classifier.preprocessing.size**2))
        images = pixels.to(self.masks.device)
        return join_windows([torch.stack([self.window(image, each) for image in images]) for each in windows], windows)

    def window(self, image: Tensor, window: slice) -> Tensor:
        """Randomness that our masks do not replace is seeded, and each image runs alone, so answers repeat."""
        rows, device = window.stop - window.start, self.masks.device
        masking = Masking(rows, lambda index, draw: self.masks.get(index, draw, window) if self.dropout else None)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), masking:
            torch.manual_seed(self.masks.seed * 4099 + window.start)
            logits: Tensor = self.classifier(image.expand(rows, -1, -1, -1))
        return logits.float()
