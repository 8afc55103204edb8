"""Anyone's network behind one signature: uint8 pixels [N, H, W, channels] in, logits [N, C] out."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import ModelError
from ..images.preprocessing import Normalise, Pixels, Preprocessing
from .outputs import as_matrix, main_output

Activation: TypeAlias = Literal["softmax", "sigmoid"]

_ACTIVATIONS: dict[Callable[..., Any], Activation] = {
    **dict.fromkeys((F.softmax, torch.softmax, Tensor.softmax), "softmax"),
    **dict.fromkeys((F.log_softmax, torch.log_softmax, Tensor.log_softmax), "softmax"),
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid), "sigmoid"),
}


class Classifier(nn.Module):
    """A network with one logit z is a classifier of two classes, with the logits (0, z)."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.normalise = Normalise(preprocessing)
        self.network = network
        self.final_activation: Activation | None = None
        self.squeezes = False
        self.emits_log_probabilities = False

    def forward(self, pixels: Tensor) -> Tensor:
        watch = _Watch(pixels.shape[0])
        with watch if self.final_activation or self.squeezes else nullcontext():
            output = main_output(self.run_network(pixels))
        logits = as_matrix(watch.inputs[self.final_activation] if self.final_activation else output, pixels.shape[0])
        return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def run_network(self, pixels: Tensor) -> Any:
        """Whatever the network itself returns."""
        return self.network(self.normalise(pixels).contiguous())  # Much code calls `view`, which needs this layout.

    def probe(self, count: int) -> Tensor:
        return torch.from_numpy(probe_images(self.preprocessing, count)).to(self.normalise.scale.device)

    @torch.no_grad()
    def adapt(self) -> None:
        """Run the network in its present mode, and allow from now on for how it ends.

        If it returns probabilities, we take what goes into its softmax or sigmoid. If it calls `squeeze()`, which
        removes the batch axis of a single image, we keep that axis.
        """
        pixels, watch = self.probe(3), _Watch(3)
        with torch.random.fork_rng(devices=[]), watch:
            torch.default_generator.manual_seed(0)
            output = as_matrix(main_output(self.run_network(pixels)), 3)
        self.squeezes, self.final_activation = watch.saw_squeeze, None
        is_binary = output.shape[1] == 1
        self.emits_log_probabilities = not is_binary and bool(output.logsumexp(1).abs().max() < 1e-2)
        if not (output.min() >= 0 and output.max() <= 1):
            return
        activation: Activation = "sigmoid" if is_binary else "softmax"
        if (given := watch.inputs.get(activation)) is not None and given.numel() == output.numel():
            logits = given.reshape(output.shape)
            if torch.allclose(logits.sigmoid() if is_binary else logits.softmax(1), output, atol=1e-5):
                self.final_activation = activation
        if not self.final_activation and not is_binary:  # A single logit may well lie between 0 and 1.
            raise ModelError(
                "the network returns values in [0, 1], and not from a final softmax; make it return logits"
            )


def probe_images(preprocessing: Preprocessing, count: int) -> Pixels:
    """Seeded pictures with detail at every scale, as photographs have, for the checks that run when a model loads."""
    random = np.random.default_rng(0)
    height, width, channels = preprocessing.shape

    def blur(side: int) -> Any:
        noise = Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8))
        return np.asarray(noise.resize((width, height), Image.Resampling.BICUBIC), np.float32) - 128

    images = np.stack([128 + sum(blur(side) / side**0.5 for side in (2, 4, 8, 16, 32)) for _ in range(count)])
    return np.ascontiguousarray(images.clip(0, 255).astype(np.uint8)[..., :channels])


class _Watch(TorchFunctionMode):
    """Records the input of the latest softmax and sigmoid, and stops `squeeze()` from removing the batch axis."""

    def __init__(self, images: int) -> None:
        self._images = images
        self.inputs: dict[Activation, Tensor] = {}
        self.saw_squeeze = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ACTIVATIONS:
            self.inputs[_ACTIVATIONS[func]] = args[0] if args else kwargs["input"]
        elif func in (torch.squeeze, Tensor.squeeze) and len(args) == 1 and not kwargs:
            (x,) = args
            if x.ndim and x.shape[0] == self._images:
                self.saw_squeeze = True
                return x.reshape(-1, *[size for size in x.shape[1:] if size != 1])
        return func(*args, **(kwargs or {}))
