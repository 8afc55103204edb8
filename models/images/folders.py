"""Find the image files in a folder, and the class folder that each is in."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ..errors import ModelError
from .decoding import FORMATS, other_format

# The second line's formats are not read. They are listed so that such a file is reported and not skipped in silence.
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"}
    | {".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm", ".dcm"}
)
_CLUTTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini"})


def find_images(folder: Path) -> list[Path]:
    return list(walk_images(folder))


def walk_images(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image at any depth below `folder`, in sorted order. Links are followed, unless they lead back up."""
    if not folder.is_dir():
        raise ModelError(f"{folder} is not a folder")
    if (here := folder.resolve()) in _above:
        return
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if not entry.name.startswith(".") and entry.name not in _CLUTTER)
    for name in names:
        path = folder / name
        if path.is_dir():
            yield from walk_images(path, _above | {here})
        elif is_image(path):
            yield path


def class_folder(file: Path, root: Path) -> str | None:
    """The name of the folder directly under `root` that holds `file`, or None if `root` itself holds it."""
    first, *rest = file.relative_to(root).parts
    return first if rest else None


def is_image(path: Path) -> bool:
    """By its suffix, or else by its first bytes, since files from a download or a database often have no suffix."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return bool(other_format(file.read(256)) or Image.open(file, formats=FORMATS))
    except Image.DecompressionBombError:
        return True
    except Exception:  # Pillow raises many kinds of exception on a file that only begins like an image.
        return False
