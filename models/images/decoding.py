"""From encoded bytes to the picture that a person would see: upright, opaque, 8 bits a channel."""

import io
import re
import warnings
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from ..errors import ImageError, OversizedImageError, UnsupportedImageError
from .metadata import strip_metadata

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535

_FORMATS_READ = "the formats read are JPEG, PNG, WebP, BMP, TIFF, GIF and AVIF"
_TOO_LARGE = f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels, or {MAX_SIDE} a side; scale it down"
# How files begin in the formats that people often have and that we do not read.
_OTHER_FORMATS = {
    "HEIC": rb".{4}ftyp(he[iv][cxms]|m[is]f1(?!.{0,40}avif))",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "DICOM": rb".{128}DICM",
    "PPM or PGM": rb"P[2356]\s+[#\d]",
}
# For each value of EXIF's orientation tag, what turns the stored picture upright. From 5 on, the sides swap.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Our own limit is lower than the one that Pillow warns at.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Pillow knows a 16-bit TIFF whose 0 is white only in little-endian byte order, so add the big-endian one.
TiffImagePlugin.OPEN_INFO.setdefault((TiffImagePlugin.MM, 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


def open_image(data: bytes) -> Image.Image:
    """Read the header alone, and check the format and the size."""
    if not data:
        raise ImageError("the image is empty (0 bytes)")
    try:
        image = _open(data)
    except UnidentifiedImageError:
        if name := other_format(data):
            raise UnsupportedImageError(f"this is a {name} image; convert it, as {_FORMATS_READ}") from None
        raise UnsupportedImageError(f"not an image, or its header is damaged; {_FORMATS_READ}") from None
    except Image.DecompressionBombError:
        raise OversizedImageError(_TOO_LARGE) from None
    except Exception as error:
        raise _damaged(error) from error
    check_size(*image.size)
    return image


def other_format(head: bytes) -> str | None:
    """The name of an image format that we do not read, from a file's first 132 bytes or more."""
    return next((name for name, start in _OTHER_FORMATS.items() if re.match(start, head, re.DOTALL)), None)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise OversizedImageError(_TOO_LARGE)


def decode(image: Image.Image, at_least: int) -> tuple[Image.Image, tuple[int, int]]:
    """Decode to RGB or grey, and return that with its upright size at full scale.

    A JPEG may come at a reduced scale that leaves both sides `at_least` pixels long. An image that was already loaded
    is not modified.
    """
    width, height = image.size
    try:
        image = _load(image, at_least)
        picture = _opaque(_eight_bit(image))
    except ImageError:
        raise
    except Exception as error:
        raise _damaged(error) from error
    if (orientation := _orientation(image)) is None:
        return picture, (width, height)
    return picture.transpose(_TURNS[orientation]), (height, width) if orientation >= 5 else (width, height)


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except (OSError, ValueError):
        return _open_without_metadata(data)


def _open_without_metadata(data: bytes) -> Image.Image:
    stripped = strip_metadata(data)
    image = Image.open(io.BytesIO(stripped.data), formats=FORMATS)
    if stripped.exif:
        image.info["exif"] = stripped.exif
    return image


def _load(image: Image.Image, at_least: int) -> Image.Image:
    file = getattr(image, "fp", None)
    image.draft(None, (at_least, at_least))
    _scale_transparent_colour(image)
    try:
        image.load()
    except Exception:
        # Only a PNG can have metadata after its pixels, where opening it did not look.
        if image.format != "PNG" or not isinstance(file, io.BytesIO):
            raise
        image = _open_without_metadata(file.getvalue())
        _scale_transparent_colour(image)
        image.load()
    return image


def _orientation(image: Image.Image) -> int | None:
    """None if the picture is upright or its EXIF cannot be read. Pillow turns a TIFF itself, while loading it."""
    with suppress(Exception):  # Pillow raises many kinds of exception on damaged EXIF.
        if image.format != "TIFF" and (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return None


def _damaged(error: Exception) -> ImageError:
    # Pillow's decoders raise a dozen kinds of exception on damaged input.
    return ImageError(f"the image is truncated or damaged ({error})")


def _scale_transparent_colour(image: Image.Image) -> None:
    """Pillow scales a PNG's pixels to 8 bits but not its transparent colour, which would then match no pixel."""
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
        return _deep_grey(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # A profile that is damaged, or is not for CMYK, is ignored.
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow leaves these levels as they are stored, even where a TIFF says that it has 12 bits or that 0 is white."""
    tags, levels = getattr(image, "tag_v2", {}), np.asarray(image)
    white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    grey = ((levels.astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "L") else image.convert("RGB")
    layer = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
