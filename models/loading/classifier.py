"""Anyone's network behind one signature: uint8 pixels [N, H, W, channels] in, logits [N, C] out."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import ModelError
from ..images.preprocessing import Normalise, Pixels, Preprocessing


class Classifier(nn.Module):
    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.normalise = Normalise(preprocessing)
        self.network = network
        self.skips_softmax = False

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalise(pixels).contiguous()  # Much code calls `view`, which needs this layout.
        if not self.skips_softmax:
            return _main_output(self.network(images))
        with _SoftmaxWatch() as watch:
            output = _main_output(self.network(images))
        if watch.last is None or watch.last[1].shape != output.shape:
            raise ModelError("the network returns probabilities, and not from a final softmax; make it return logits")
        logits: Tensor = watch.last[0]
        return logits

    def probe(self, count: int) -> Tensor:
        return torch.from_numpy(probe_images(self.preprocessing, count)).to(self.normalise.scale.device)

    @torch.no_grad()
    def skip_any_softmax(self) -> None:
        """If the network ends in a softmax, answer with what goes into it from now on."""

        def run() -> Tensor:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                output: Tensor = self(self.probe(3))
                return output

        self.skips_softmax = False
        output = run()
        if output.min() >= 0 and output.max() <= 1:
            self.skips_softmax = True
            if not torch.allclose(run().softmax(-1), output, atol=1e-5):
                raise ModelError("the network returns values in [0, 1] that are not its logits' softmax; return logits")


def probe_images(preprocessing: Preprocessing, count: int) -> Pixels:
    """Seeded pictures with detail at every scale, as photographs have, for the checks at load."""
    random = np.random.default_rng(0)
    size, _, channels = preprocessing.shape

    def blur(side: int) -> Any:
        noise = Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8))
        return np.asarray(noise.resize((size, size), Image.Resampling.BICUBIC), np.float32) - 128

    images = np.stack([128 + sum(blur(side) / side**0.5 for side in (2, 4, 8, 16, 32)) for _ in range(count)])
    return np.ascontiguousarray(images.clip(0, 255).astype(np.uint8)[..., :channels])


@torch.no_grad()
def count_classes(classifier: Classifier) -> int:
    try:
        output = classifier.eval()(classifier.probe(2))
    except ModelError:
        raise
    except Exception as error:  # The user's code may raise anything.
        size, _, channels = classifier.preprocessing.shape
        raise ModelError(
            f"the network fails on {size}×{size} images with {channels} channel(s); check input_size, and that mean "
            f"has one number a channel ({type(error).__name__}: {error})"
        ) from error
    if output.ndim != 2 or len(output) != 2 or output.shape[1] < 2:
        raise ModelError(
            f"for 2 images the network returns {list(output.shape)}, not [2, classes] with 2 or more classes"
        )
    return int(output.shape[1])


def _main_output(output: Any) -> Tensor:
    """Networks with auxiliary heads return those too, after or beside the logits."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise ModelError("the network must return logits: a tensor, the first of a tuple, or `logits` in a mapping")
    return output


class _SoftmaxWatch(TorchFunctionMode):
    last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (F.softmax, torch.softmax, Tensor.softmax, F.log_softmax, torch.log_softmax, Tensor.log_softmax):
            self.last = (args[0] if args else kwargs["input"]), result
        return result
