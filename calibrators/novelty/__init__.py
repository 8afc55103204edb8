"""Tell how unlike the validation images an image is, from the network's activations or from its logits alone."""

from .model import Novelty, NoveltyFit, fit_novelty

__all__ = ["Novelty", "NoveltyFit", "fit_novelty"]
