"""Image files on disk, and data sets laid out as one folder a class."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ImageError, ModelError
from .decoding import SUFFIXES, open_image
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


def find_classes(root: Path) -> ClassFolders:
    """The images of `root`'s folders, which are numbered in sorted order."""
    images = {entry.name: files for entry in _entries(root) if entry.is_dir() and (files := find_images(entry))}
    return ClassFolders(
        files=tuple(file for files in images.values() for file in files),
        targets=tuple(target for target, files in enumerate(images.values()) for _ in files),
        classes=tuple(images),
    )


def match_classes(found: ClassFolders, labels: Sequence[str], aliases: Mapping[str, int]) -> list[int] | None:
    """Each image's class among `labels`, by its folder's name. None if no folder is named after a class."""
    spellings: dict[str, set[int]] = defaultdict(set)
    for number, label in enumerate(labels):
        for name in (label, *label.split(", ")):  # ImageNet's labels list synonyms.
            spellings[_spelling(name)].add(number)

    def candidates(folder: str) -> set[int]:
        exact = {number for number, label in enumerate(labels) if label == folder}
        return {aliases[folder]} if folder in aliases else exact or spellings[_spelling(folder)]

    matches = {folder: candidates(folder) for folder in found.classes}
    if not any(matches.values()):
        # A model with no label names takes its classes in sorted order, as torchvision's ImageFolder numbers them.
        unnamed = all(label.isdecimal() for label in labels) and len(labels) == len(matches)
        return list(found.targets) if unnamed else None
    if unknown := [folder for folder, numbers in matches.items() if len(numbers) != 1]:
        raise ModelError(
            f"{len(unknown)} folder(s) match no single label of the model: {unknown[:5]}; name each after its class, "
            f"such as {list(labels[:3])}, or pass --unlabelled"
        )
    return [min(matches[found.classes[target]]) for target in found.targets]


def _entries(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ModelError(f"{folder} is not a folder")
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name not in _CLUTTER)
    return sorted(entries, key=lambda entry: entry.name)


def _spelling(name: str) -> str:
    """The same for names that differ in case, in underscores for spaces, or in how accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")
