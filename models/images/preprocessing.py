"""The one way from a picture to a network's input, shared by training, collecting and serving."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from .decoding import decode

Pixels: TypeAlias = NDArray[np.uint8]
Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic", "lanczos", "box"]
ResizeMode: TypeAlias = Literal["crop", "stretch"]

# A JPEG decoded at this multiple of the final size, or more, resizes to nearly the pixels of a full decode.
_REDUCING_GAP = 3
# Of a longer, thinner image only the kept part is resampled: that bounds memory, and moves a pixel by rounding alone.
_MAX_ASPECT = 8


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `resize` (the shorter side, or both when stretching), then keep the central `size` square."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: int
    mode: ResizeMode = "crop"
    interpolation: Interpolation = "bilinear"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, len(self.mean)

    def __call__(self, image: Image.Image) -> Pixels:
        """Decode an opened image to uint8 [size, size, channels]."""
        picture, full_size = decode(image, at_least=_REDUCING_GAP * self.resize)
        if len(self.mean) == 1:
            picture = picture.convert("L")
        # Sizes are rounded as torchvision's Resize and CenterCrop round them, so the pixels are the same.
        width, height = (
            self.resize if self.mode == "stretch" else int(self.resize * side / min(full_size)) for side in full_size
        )
        left, top = round((width - self.size) / 2), round((height - self.size) / 2)
        kept = (left, top, left + self.size, top + self.size)
        resampling = Image.Resampling[self.interpolation.upper()]
        if max(width, height) <= _MAX_ASPECT * self.resize:
            picture = picture.resize((width, height), resampling).crop(kept)
        else:
            x, y = picture.width / width, picture.height / height
            picture = picture.resize(
                (self.size, self.size), resampling, (kept[0] * x, kept[1] * y, kept[2] * x, kept[3] * y)
            )
        return np.asarray(picture.convert("RGB") if len(self.mean) == 3 else picture).reshape(self.shape)


class Normalise(nn.Module):
    """uint8 [N, H, W, channels] to standardised [N, channels, H, W], channels-last in memory."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels * self.scale + self.shift).permute(0, 3, 1, 2)
