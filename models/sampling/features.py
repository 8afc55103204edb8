"""Read a network's inner activations as it runs, for the novelty score.

Activations are read where they enter a convolution or a linear layer. That finds them whatever activation function the
network uses and however it calls it, and it leaves an engine free to fuse each layer with what follows it.

Stored detectors are fitted to these features, so the choice of layers is part of the stored format.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..loading.classifier import Classifier

_LAYERS = (F.linear, F.conv1d, F.conv2d, F.conv3d)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)

_EARLY_LAYERS = 4
# Only the first so many channels of a layer are read, which bounds the size of collected files and of a detector.
_EARLY_CHANNELS = 128
_LAST_CHANNELS = 2048


class Call(NamedTuple):
    """Names one call in a run: the n-th call of this function on an input of this shape, the batch left out."""

    function: str
    shape: str
    occurrence: int


@dataclass(frozen=True)
class Tap:
    """The input of one call, and how to summarise it."""

    call: Call
    shape: tuple[int, ...]
    """For one image."""
    channel_axis: int
    """Counted from the end."""
    early: bool = False

    @property
    def is_dropout(self) -> bool:
        return "dropout" in self.call.function

    @property
    def channels(self) -> int:
        return min(self.shape[self.channel_axis], _EARLY_CHANNELS if self.early else _LAST_CHANNELS)

    @property
    def width(self) -> int:
        return self.channels * (2 if self.early else 1)

    def read(self, x: Tensor) -> Tensor:
        """Each channel's mean over the image, followed for an early tap by its standard deviation."""
        if self.channels < x.shape[self.channel_axis]:
            x = x.narrow(self.channel_axis, 0, self.channels)
        if x.ndim == 2:
            x = x.unsqueeze(1)
        positions = [axis for axis in range(1, x.ndim) if axis != x.ndim + self.channel_axis]
        mean = x.mean(positions, keepdim=True)
        if not self.early:
            return mean.flatten(1)
        deviation = x - mean  # Written out because `Tensor.std` is several times slower on a CPU.
        return torch.cat([mean.flatten(1), (deviation * deviation).mean(positions).sqrt()], 1)


class FeatureTaps(nn.Module):
    """A classifier that also returns features. Make it after `prepare_for_sampling`.

    The early features describe up to four layers near the input, and the last features are what the final layer
    receives. Where no such layers can be seen, as in a scripted network, the image and the logits take their places.
    """

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        again = set(_list_taps(classifier, 3))  # An axis can equal one batch size by chance, but not two.
        taps = [tap for tap in _list_taps(classifier, 2) if tap in again]
        layers = list(_layer_inputs(taps))
        self.early = _choose_early(layers[1:-1], taps)  # The first layer's input is the image itself.
        self.last = layers[-1] if layers else None
        height, width, channels = classifier.preprocessing.shape
        self._image = Tap(Call("image", "", 0), (channels, height, width), -3, early=True)
        self.early_width = sum(tap.width for tap in self.early or [self._image])

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From uint8 pixels to logits [N, C], early features [N, De] and last features [N, Dl]."""
        found: dict[Tap, Tensor] = {}

        def read(call: Call, x: Tensor) -> None:
            found.update({tap: tap.read(x) for tap in (*self.early, self.last) if tap and tap.call == call})

        with _Watch(read):
            logits: Tensor = self.classifier(pixels)

        def features(tap: Tap) -> Tensor:
            """A network that branches on its input may skip a layer for some images, which then reads as zeros."""
            return found[tap] if tap in found else logits.new_zeros(logits.shape[0], tap.width)

        early = [features(tap) for tap in self.early] or [self._image.read(self.classifier.normalise(pixels))]
        return logits, torch.cat(early, 1), features(self.last) if self.last else logits[:, :_LAST_CHANNELS].clone()


def _layer_inputs(taps: Sequence[Tap]) -> Iterator[Tap]:
    """Each layer's input. If dropout acts on it, it is read beforehand, so that those masks leave no trace in it."""
    for before, tap in zip([None, *taps], taps, strict=False):
        if tap.is_dropout:
            continue
        if before and before.is_dropout and math.prod(before.shape) == math.prod(tap.shape):
            yield replace(tap, call=before.call) if before.shape == tap.shape else before
        else:
            yield tap


def _choose_early(hidden: Sequence[Tap], taps: Sequence[Tap]) -> list[Tap]:
    """Inputs that no dropout reaches are preferred, since they are read once for an image and not for every pass."""
    first_dropout = next((index for index, tap in enumerate(taps) if tap.is_dropout), len(taps))
    unreached = {tap.call for tap in taps[: first_dropout + 1]}
    chosen = [tap for tap in hidden if tap.call in unreached] or hidden
    return [replace(tap, early=True) for tap in chosen[:_EARLY_LAYERS]]


@torch.no_grad()
def _list_taps(classifier: Classifier, images: int) -> list[Tap]:
    """Every dropout call and every distinct layer input that has one row for each image, in the order that they run."""
    taps: list[Tap] = []
    seen: set[float] = set()

    def note(call: Call, x: Tensor) -> None:
        if x.ndim < 2 or len(x) != images or not x.is_floating_point():
            return
        tap = Tap(call, tuple(x.shape[1:]), -1 if call.function == "linear" else 1 - x.ndim)
        if tap.is_dropout:
            taps.append(tap)
        elif (checksum := x.abs().sum(dtype=torch.float64).item()) not in seen:  # Layers may share an input.
            seen.add(checksum)
            taps.append(tap)

    with torch.random.fork_rng(devices=[]), _Watch(note):
        torch.default_generator.manual_seed(0)  # A network may skip layers at random.
        classifier(classifier.probe(images))
    return taps


class _Watch(TorchFunctionMode):
    """Shows `visit` the input of each layer and each dropout, before the call can change it in place."""

    def __init__(self, visit: Callable[[Call, Tensor], None]) -> None:
        self._visit = visit
        self._counts: Counter[tuple[str, str]] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LAYERS or (func in _DROPOUTS and kwargs["p"] > 0):
            x = args[0] if args else kwargs["input"]
            name = func.__name__, str(list(x.shape[1:]))  # As text, since sizes are symbols during an export.
            self._counts[name] += 1
            self._visit(Call(*name, self._counts[name]), x)
        return func(*args, **kwargs)
