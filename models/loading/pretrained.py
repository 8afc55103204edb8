"""What a library of pretrained models gives us."""

from typing import NamedTuple

from torch import nn

from ..images.preprocessing import Preprocessing
from .networks import Factory


class Pretrained(NamedTuple):
    network: nn.Module
    preprocessing: Preprocessing
    labels: tuple[str, ...] | None
    factory: Factory
    """Builds the same network, without its weights and without the hub."""
