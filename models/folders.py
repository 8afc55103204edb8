"""Image files on disk, and data sets laid out as one folder a class."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import ImageError, ModelError
from .images import SUFFIXES, open_image
from .preprocessing import Pixels, Preprocessing

_CLUTTER = frozenset({"__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini"})
# Taken along so that they are refused by name: skipping them would thin the data set in silence.
_OTHER_IMAGES = frozenset({".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm", ".dcm"})


@dataclass(frozen=True)
class ClassFolders:
    files: tuple[Path, ...]
    targets: tuple[int, ...]
    classes: tuple[str, ...]


def read_image(path: Path, preprocessing: Preprocessing) -> Pixels:
    try:
        return preprocessing(open_image(path.read_bytes()))
    except OSError as error:
        raise ImageError(f"cannot read {path}: {error.strerror}") from None
    except ImageError as error:
        raise ImageError(f"{path}: {error}") from None


def find_images(folder: Path) -> list[Path]:
    """Every image at any depth below `folder`, in sorted order."""
    found = []
    for entry in _entries(folder):
        if entry.is_dir():
            found += find_images(entry)
        elif entry.suffix.lower() in SUFFIXES | _OTHER_IMAGES:
            found.append(entry)
    return found


def find_classes(root: Path, labels: Sequence[str] | None = None) -> ClassFolders:
    """The images of `root`'s folders. Folders are matched to `labels` by name, or else numbered in sorted order."""
    images = {entry.name: files for entry in _entries(root) if entry.is_dir() and (files := find_images(entry))}
    if not images:
        raise ModelError(f"{root} has no class folders with images; lay it out as {root / 'CLASS' / 'image.png'}")
    classes = tuple(labels or images)
    targets = _match(list(images), classes) if labels else range(len(classes))
    return ClassFolders(
        files=tuple(file for files in images.values() for file in files),
        targets=tuple(target for target, files in zip(targets, images.values(), strict=True) for _ in files),
        classes=classes,
    )


def _entries(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ModelError(f"{folder} is not a folder")
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name not in _CLUTTER)
    return sorted(entries, key=lambda entry: entry.name)


def _match(folders: Sequence[str], labels: Sequence[str]) -> list[int]:
    counts = Counter(map(_spelling, labels))
    index = {_spelling(label): number for number, label in enumerate(labels) if counts[_spelling(label)] == 1}
    exact = {label: number for number, label in enumerate(labels) if labels.count(label) == 1}
    targets = [exact.get(name, index.get(_spelling(name), -1)) for name in folders]
    if unknown := [name for name, target in zip(folders, targets, strict=True) if target < 0]:
        raise ModelError(
            f"{len(unknown)} folder(s) match no single label of the model: {unknown[:5]}; name each after its class, "
            f"such as {list(labels[:3])}, or pass --unlabelled"
        )
    return targets


def _spelling(name: str) -> str:
    """The same for names that differ in case, in underscores for spaces, or in how accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")
