"""Run a newly loaded network once, to see that it is a classifier and to learn what it returns."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from ..errors import ModelError
from ..images.preprocessing import Preprocessing
from .classifier import Classifier
from .outputs import OutputKey, as_matrix, choose_output, main_output, select_output

_IMAGES = 2
_HEAD_NAMES = ("fc", "head", "heads", "classifier")


def inspect_network(
    network: nn.Module, preprocessing: Preprocessing, output: OutputKey | None = None, classes: int | None = None
) -> tuple[int, OutputKey | None]:
    """Return the class count, and the key of the logits if they are not the usual output.

    `output` and `classes` are what the card says of them. The network is left on the CPU, in float32 and eval mode,
    and returning its logits.
    """
    classifier = Classifier(network.float().cpu(), preprocessing).eval()
    pixels = classifier.probe(_IMAGES)
    with _explaining_failure(preprocessing):
        with torch.no_grad():
            returned = classifier.run_network(pixels)
        if not isinstance(returned, torch.Tensor):
            with torch.enable_grad():  # The record kept for gradients shows which layers each output came from.
                returned = classifier.requires_grad_().run_network(pixels)
        if (key := choose_output(returned, _IMAGES, output, classes)) is not None:
            select_output(network, key)
            returned = classifier.run_network(pixels)
    width = as_matrix(main_output(returned), _IMAGES).shape[1]
    if _has_no_head(network, width):
        raise ModelError(
            f"the network has no classification head (as with num_classes=0), so its {width} outputs are features and "
            f"not classes; use a model that was trained to classify"
        )
    return max(width, 2), key


def _has_no_head(network: nn.Module, width: int) -> bool:
    """timm and torchvision users remove a head by putting `nn.Identity` in its place."""
    if getattr(network, "num_classes", None) == 0:  # A head may have been put in by hand since.
        return width in (getattr(network, "head_hidden_size", None), getattr(network, "num_features", None))
    name, last = [("", network), *network.named_children()][-1]
    return name in _HEAD_NAMES and isinstance(last, nn.Identity)


@contextmanager
def _explaining_failure(preprocessing: Preprocessing) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # The user's code may raise anything.
        height, width, channels = preprocessing.shape
        raise ModelError(
            f"the network fails on {height}×{width} images with {channels} channel(s); check input_size, and that "
            f"mean has one number for each channel ({type(error).__name__}: {error})"
        ) from error
