"""What every engine offers."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ..sampling.samples import Samples


class Engine(Protocol):
    @property
    def batch_sizes(self) -> Sequence[int]:
        """The batch sizes for which it runs different code. Each of them is checked at load."""

    def __call__(self, pixels: Tensor) -> Samples:
        """From uint8 [N, H, W, channels] on the CPU to samples on the engine's device."""
