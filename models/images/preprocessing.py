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
Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
ResizeMode: TypeAlias = Literal["crop", "stretch", "pad"]
CropRounding: TypeAlias = Literal["even", "down"]
ChannelOrder: TypeAlias = Literal["RGB", "BGR"]
Size: TypeAlias = int | tuple[int, int]
"""The side of a square, or a height and a width."""

# A JPEG decoded at this multiple of the final size, or more, resizes to nearly the pixels of a full decode.
_REDUCING_GAP = 3
# In a longer, thinner image only the part that is kept is resized. That bounds memory, and changes only the rounding.
_MAX_ASPECT = 8


def sides(size: Size) -> tuple[int, int]:
    """Height and width."""
    return (size, size) if isinstance(size, int) else size


def as_size(height: int, width: int) -> Size:
    """A square is always written as one number, so that it has one fingerprint."""
    return height if height == width else (height, width)


@dataclass(frozen=True)
class Preprocessing:
    """Resize a picture to `resize`, then keep its central `size`, with borders where the picture is smaller."""

    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize: Size
    mode: ResizeMode = "crop"
    """`crop` scales the picture until it covers `resize`, `pad` until it fits inside, and `stretch` to exactly that."""
    interpolation: Interpolation = "bilinear"
    crop_rounding: CropRounding = "even"
    """How a margin of half a pixel is rounded: to even by torchvision and timm, and down by transformers."""
    channel_order: ChannelOrder = "RGB"
    """The order in which the network takes the channels. `mean`, `std` and pixels are always in RGB order."""

    @property
    def shape(self) -> tuple[int, int, int]:
        """Height, width and channels."""
        return *sides(self.size), len(self.mean)

    @property
    def shrinks_inside(self) -> bool:
        """Whether `resize` is so small that every picture is left with borders."""
        resize, size = sides(self.resize), sides(self.size)
        if isinstance(self.resize, int) and self.mode == "crop":  # One number then sets only the shorter side.
            return self.resize < min(size)
        return resize[0] < size[0] or resize[1] < size[1]

    def __call__(self, image: Image.Image) -> Pixels:
        """Decode an opened image to uint8 [height, width, channels]."""
        picture, full_size = decode(image, at_least=_REDUCING_GAP * max(sides(self.resize)))
        mode = "L" if len(self.mean) == 1 else "RGB"
        picture = self._resize_and_crop(picture.convert("L") if mode == "L" else picture, *self._resized(*full_size))
        return np.array(self._with_borders(picture.convert(mode))).reshape(self.shape)

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        """The width and height after resizing, rounded as torchvision and timm round them."""
        to_height, to_width = sides(self.resize)
        if self.mode == "stretch":
            return to_width, to_height
        if self.mode == "crop" and to_height == to_width:
            return int(to_width * width / min(width, height)), int(to_height * height / min(width, height))
        shrink = (min if self.mode == "crop" else max)(width / to_width, height / to_height)
        return max(1, round(width / shrink)), max(1, round(height / shrink))

    def _resize_and_crop(self, picture: Image.Image, width: int, height: int) -> Image.Image:
        kept_height, kept_width = min(self.shape[0], height), min(self.shape[1], width)
        left, top = (
            round(margin / 2) if self.crop_rounding == "even" else margin // 2
            for margin in (width - kept_width, height - kept_height)
        )
        right, bottom = left + kept_width, top + kept_height
        resampling = Image.Resampling[self.interpolation.upper()]
        if max(width, height) <= _MAX_ASPECT * max(sides(self.resize)):
            return picture.resize((width, height), resampling).crop((left, top, right, bottom))
        x, y = picture.width / width, picture.height / height
        return picture.resize((kept_width, kept_height), resampling, (left * x, top * y, right * x, bottom * y))

    def _with_borders(self, picture: Image.Image) -> Image.Image:
        """As in timm, borders have the mean colour in `pad` mode, and are otherwise black."""
        height, width, _ = self.shape
        if picture.size == (width, height):
            return picture
        colour = tuple(round(255 * mean) if self.mode == "pad" else 0 for mean in self.mean)
        canvas = Image.new(picture.mode, (width, height), colour)
        canvas.paste(picture, ((width - picture.width) // 2, (height - picture.height) // 2))
        return canvas


class Normalise(nn.Module):
    """uint8 [N, H, W, channels] to standardised [N, channels, H, W], channels-last in memory."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("shift", -mean / std)
        self.reverses_channels = preprocessing.channel_order == "BGR"

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels * self.scale + self.shift
        return (images.flip(3) if self.reverses_channels else images).permute(0, 3, 1, 2)
