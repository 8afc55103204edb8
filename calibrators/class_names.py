"""Match names, as they are spelled in labels, column headings and folders, to a model's classes."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence


def matching_classes(names: Iterable[str], classes: Sequence[str]) -> list[list[int]]:
    """For each name, the indices of the classes that it could mean. The closest kind of match that has any is used.

    A name matches a class as written; or apart from case, underscores, leading zeros and how accents are encoded; or,
    in that looser way, as one of the synonyms in a label such as "tench, Tinca tinca".
    """
    exact, loose, synonyms = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, label in enumerate(classes):
        exact[label].append(index)
        loose[_loosely(label)].append(index)
        for synonym in {_loosely(part) for part in label.split(", ")}:
            synonyms[synonym].append(index)
    return [exact[name] or loose[_loosely(name)] or synonyms[_loosely(name)] for name in names]


def find_classes(names: Iterable[str], classes: Sequence[str]) -> list[int | None]:
    """For each name, the index of its class, or None if it matches no class or several."""
    return [found[0] if len(found) == 1 else None for found in matching_classes(names, classes)]


def _loosely(name: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
    return name.lstrip("0") or "0" if name.isdecimal() else name
