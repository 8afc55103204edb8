"""From encoded bytes to the picture that a person would see: upright, opaque, 8 bits a channel."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from ..errors import ImageError, OversizedImageError, UnsupportedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"})
MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535

_TOO_LARGE = f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels, or {MAX_SIDE} a side; scale it down"
_QUARTER_TURNS = (5, 6, 7, 8)

# Our own limit is lower than the one that Pillow warns at.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def open_image(data: bytes) -> Image.Image:
    """Read the header alone, and check the format and the size."""
    if not data:
        raise ImageError("the image is empty (0 bytes)")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise UnsupportedImageError(
            "not an image, or its header is damaged; the formats read are JPEG, PNG, WebP, BMP, TIFF, GIF and AVIF"
        ) from None
    except Image.DecompressionBombError:
        raise OversizedImageError(_TOO_LARGE) from None
    except Exception as error:
        raise _damaged(error) from error
    check_size(*image.size)
    return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise OversizedImageError(_TOO_LARGE)


def decode(image: Image.Image, at_least: int) -> tuple[Image.Image, tuple[int, int]]:
    """Decode to RGB or grey, and return that with its upright size at full scale.

    A JPEG may come at a reduced scale that leaves both sides `at_least` pixels long.
    """
    width, height = image.size
    try:
        _scale_transparent_colour(image)
        image.draft(None, (at_least, at_least))
        # Pillow turns a TIFF itself, and reports the turned size from the start.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS:
            width, height = height, width
        ImageOps.exif_transpose(image, in_place=True)
        return _opaque(_eight_bit(image)), (width, height)
    except ImageError:
        raise
    except Exception as error:
        raise _damaged(error) from error


def _damaged(error: Exception) -> ImageError:
    # Pillow's decoders raise a dozen kinds of exception on damaged input.
    return ImageError(f"the image is truncated or damaged ({error})")


def _scale_transparent_colour(image: Image.Image) -> None:
    """Pillow brings such PNGs' pixels to 8 bits, but not their tRNS colour, which would then match none of them."""
    if isinstance(image, PngImageFile) and image.tile and (colour := image.info.get("transparency")) is not None:
        depth = image.tile[0].args
        if depth == "RGB;16B":
            image.info["transparency"] = tuple(channel >> 8 for channel in colour)
        elif depth in ("L;2", "L;4") and colour < 16:
            image.info["transparency"] = colour * (85 if depth == "L;2" else 17)


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise UnsupportedImageError("signed, 32-bit and floating-point pixels have no agreed range; use 8 or 16 bits")
    if image.mode.startswith("I;16"):
        levels = np.asarray(image)
        grey = ((levels.astype(np.uint32) + 128) // 257).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "L") else image.convert("RGB")
    layer = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
