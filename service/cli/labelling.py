"""Turn the class names of folders or of a manifest into a model's class indices."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ...calibrators.class_names import matching_classes
from ...models.loading.imagenet import SYNSET, synset_indices, synset_words
from ...models.loading.model import Model
from ..errors import SetupError
from .image_sets import ImageSet

Order: TypeAlias = Mapping[str, int]
"""The class index of each name."""

_NUMERIC, _ALPHABETICAL = "numeric order (0, 1, 2 … 10)", "ImageFolder's alphabetical order (0, 1, 10, 11, 2 …)"
# How many standard deviations of a sign test the better order must win by.
_CLEAR_WIN = 2.5

log = logging.getLogger(__name__)


def possible_labels(images: ImageSet, model: Model) -> dict[str, Tensor]:
    """Each image's class index, under each order that the model's classes could be in.

    There is usually one order. There is none if the names have nothing to do with the model's classes, and there are
    two if they are numbers, which training may have sorted either way.
    """
    names = sorted({name for name in images.names if name is not None})
    orders = _orders(names, model, is_manifest=images.source.is_file()) if names else {}
    if orders and None in images.names:
        loose = images.files[images.names.index(None)]
        raise SetupError(f"{loose} is in no class folder; move it into one, or pass --unlabelled")
    return {title: torch.tensor([order[name or ""] for name in images.names]) for title, order in orders.items()}


def choose_labels(possible: Mapping[str, Tensor], predicted: Tensor) -> Tensor:
    """Of two orders, take the one under which the model is clearly right more often."""
    first, *others = possible.values()
    if all(torch.equal(first, other) for other in others):
        return first
    right = {title: labels == predicted for title, labels in possible.items()}
    worse, better = sorted(right, key=lambda title: int(right[title].sum()))
    wins, losses = (int((right[one] & ~right[other]).sum()) for one, other in ((better, worse), (worse, better)))
    scores = " and ".join(f"{right[title].double().mean():.0%} in {title}" for title in (better, worse))
    remedy = "list the class names in the model's order in a file, and name it with `labels` in the model's card"
    if wins - losses <= _CLEAR_WIN * math.sqrt(wins + losses):
        raise SetupError(f"cannot tell which order the model's classes are in, as its accuracy is {scores}; {remedy}")
    advice = "" if better == _NUMERIC else f" Its answers give class indices; to have the names instead, {remedy}."
    log.warning("The model's accuracy is %s, so the labels follow the first of these orders.%s", scores, advice)
    return possible[better]


def why_unlabelled(images: ImageSet, model: Model) -> str:
    kind = "folder" if images.source.is_dir() else "label"
    if not (names := set(images.names) - {None}):
        return f"{images.source} has no class {kind}s"
    if model.has_label_names:
        return f"no {kind} is named after a class such as {model.labels[0]!r}"
    return f"{images.source} has {len(names)} classes, and the model has {len(model.labels)} and no names for them"


def _orders(names: Sequence[str], model: Model, is_manifest: bool) -> dict[str, Order]:
    classes = len(model.labels)
    if any((matches := _matches(names, model)).values()):
        if unknown := [name for name, found in matches.items() if len(found) != 1]:
            raise SetupError(
                f"{len(unknown)} class name(s) match no single label of the model: {unknown[:5]}; name each after its "
                f"class, such as {list(model.labels[:3])}, or pass --unlabelled"
            )
        return {"by name": {name: found[0] for name, found in matches.items()}}
    are_numbers = all(name.isdecimal() for name in names)
    if len(names) == classes and (are_numbers or not model.has_label_names):
        return {_NUMERIC: _ranks(sorted(names, key=_numbers_by_value)), _ALPHABETICAL: _ranks(sorted(names))}
    # A few numbered folders are more likely another data set's classes than some of a model's named ones.
    if not are_numbers or (model.has_label_names and not is_manifest):
        return {}
    if outside := [name for name in names if int(name) >= classes]:
        raise SetupError(f"class {outside[0]} is outside the model's 0…{classes - 1}; correct it, or pass --unlabelled")
    numeric, alphabetical = {name: int(name) for name in names}, _ranks(sorted(map(str, range(classes))))
    if model.has_label_names or not alphabetical.keys() >= set(names):  # Padded numbers, such as 07, sort one way.
        return {_NUMERIC: numeric}
    return {_NUMERIC: numeric, _ALPHABETICAL: alphabetical}


def _matches(names: Sequence[str], model: Model) -> dict[str, list[int]]:
    """The classes that each name could mean. An ImageNet synset also goes by its place in ImageNet, or its words."""
    labels = model.labels if model.has_label_names else ()
    matches = dict(zip(names, matching_classes(names, labels), strict=True))
    if synsets := [name for name in names if SYNSET.fullmatch(name) and not matches[name]]:
        if indices := synset_indices(len(model.labels), labels or None):
            return matches | {synset: [indices[synset]] for synset in synsets if synset in indices}
        for synset, words in zip(synsets, synset_words(synsets), strict=True):
            matches[synset] = next(filter(None, matching_classes([", ".join(words), *words], labels)), [])
    return matches


def _ranks(names: Sequence[str]) -> Order:
    return {name: rank for rank, name in enumerate(names)}


def _numbers_by_value(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
