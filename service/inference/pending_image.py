"""An image whose header has been checked, and which is waiting to be decoded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from ...models.errors import ImageError
from ...models.images.decoding import check_size, open_image
from ...models.images.pixels import to_pixels
from ...models.images.preprocessing import Pixels, Preprocessing
from .admission import Work


@dataclass(frozen=True)
class PendingImage:
    name: str
    """How an error refers to the image."""
    source: bytes | Pixels
    kind: str
    area: int

    @classmethod
    def from_bytes(cls, name: str, data: bytes) -> Self:
        with _naming(name):
            image = open_image(data)
        return cls(name, data, str(image.format), image.width * image.height)

    @classmethod
    def from_pixels(cls, name: str, pixels: Pixels) -> Self:
        height, width, _ = pixels.shape
        check_size(width, height)
        return cls(name, pixels, "pixels", height * width)

    def work(self, preprocessing: Preprocessing) -> Work:
        """Decoding takes time for each pixel and for each compressed byte, at a pace that depends on the format."""
        height, width, _ = preprocessing.shape
        compressed = len(self.source) if isinstance(self.source, bytes) else 0
        return Work(self.kind, 1e-4 + 1e-8 * (self.area + height * width) + 5e-8 * compressed)


def decode_all(images: Sequence[PendingImage], preprocessing: Preprocessing) -> list[Pixels]:
    decoded = []
    for image in images:
        with _naming(image.name):
            decoded.append(to_pixels(image.source, preprocessing))
    return decoded


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise type(error)(f"{name}: {error}") from None
