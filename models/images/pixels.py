"""From an image, in any form that a caller may have it, to a model's pixels."""

from os import PathLike
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image

from ..errors import ImageError
from .decoding import check_size, open_image
from .preprocessing import Pixels, Preprocessing

ImageSource: TypeAlias = str | PathLike[str] | bytes | Image.Image | Pixels
"""A file's path, a file's bytes, a PIL image, or a uint8 array shaped [H, W] or [H, W, channels]."""


def to_pixels(image: ImageSource, preprocessing: Preprocessing) -> Pixels:
    """Return uint8 [height, width, channels]. Every form of the same picture gives the same pixels."""
    if isinstance(image, bytes):
        return preprocessing(open_image(image))
    if isinstance(image, str | PathLike):
        return _from_file(Path(image), preprocessing)
    if isinstance(image, Image.Image):
        return _from_pil(image, preprocessing)
    if isinstance(image, np.ndarray):
        return _from_array(image, preprocessing)
    raise ImageError(f"an image must be a path, bytes, a PIL image or a uint8 array, not a {type(image).__name__}")


def _from_file(path: Path, preprocessing: Preprocessing) -> Pixels:
    try:
        return preprocessing(open_image(path.read_bytes()))
    except (OSError, ValueError) as error:
        raise ImageError(f"{path}: cannot read the file ({getattr(error, 'strerror', error)})") from None
    except ImageError as error:
        raise type(error)(f"{path}: {error}") from None


def _from_pil(image: Image.Image, preprocessing: Preprocessing) -> Pixels:
    """Decoding may shrink a JPEG that is not yet loaded, so we decode its file and leave the caller's object alone."""
    if image.format in ("JPEG", "MPO") and getattr(image, "tile", None) and (file := getattr(image, "fp", None)):
        file.seek(0)
        return preprocessing(open_image(file.read()))
    if 0 in image.size:
        raise ImageError("the image has no pixels")
    check_size(*image.size)
    return preprocessing(image)


def _from_array(array: Pixels, preprocessing: Preprocessing) -> Pixels:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ImageError(
            f"an image's array must be uint8 shaped [H, W, 3] or [H, W], with values from 0 to 255, not {array.dtype} "
            f"{list(array.shape)}"
        )
    if array.shape == preprocessing.shape and preprocessing.resize == preprocessing.size:
        return array
    return _from_pil(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array), preprocessing)
