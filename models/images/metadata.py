"""Remove the metadata from a JPEG or PNG file, because Pillow refuses a whole file for one bad comment or tag."""

from collections.abc import Iterator
from typing import NamedTuple

_PNG_START, _JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# The application segments and the comment. Adobe's segment, 0xEE, stays because it says how colours are encoded.
_JPEG_METADATA = frozenset(range(0xE0, 0xF0)) - {0xEE} | {0xFE}
_JPEG_SCAN = 0xDA
# Real files have far fewer parts. Whatever follows this many is kept as it is.
_MAX_PARTS = 10_000


class Stripped(NamedTuple):
    data: bytes
    exif: bytes | None
    """The EXIF block that was removed, which may still say which way is up."""


def strip_metadata(data: bytes) -> Stripped:
    """A file in any other format is returned unchanged."""
    parts = _png_parts(data) if data.startswith(_PNG_START) else _jpeg_parts(data)
    kept, position, exif = [], 0, None
    for _, part in zip(range(_MAX_PARTS), parts, strict=False):
        if part.is_metadata:
            kept.append(data[position : part.start])
            position, exif = part.end, exif or part.exif
    return Stripped(b"".join([*kept, data[position:]]), exif)


class _Part(NamedTuple):
    start: int
    end: int
    is_metadata: bool
    exif: bytes | None


def _png_parts(data: bytes) -> Iterator[_Part]:
    """Each chunk is a length, a name, that many bytes and a checksum."""
    start = len(_PNG_START)
    while start + 12 <= len(data):
        name, end = data[start + 4 : start + 8], start + 12 + int.from_bytes(data[start : start + 4])
        yield _Part(start, end, name not in _PNG_PIXEL_CHUNKS, data[start + 8 : end - 4] if name == b"eXIf" else None)
        start = end


def _jpeg_parts(data: bytes) -> Iterator[_Part]:
    """Before the pixels, each segment is the byte 0xFF, a marker, and a length that counts its own two bytes."""
    start = len(_JPEG_START)
    while data.startswith(_JPEG_START) and start + 4 <= len(data) and data[start] == 0xFF:
        if (marker := data[start + 1]) == _JPEG_SCAN:
            return
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        body = data[start + 4 : end]
        yield _Part(start, end, marker in _JPEG_METADATA, body if body.startswith(b"Exif\0") else None)
        start = end
