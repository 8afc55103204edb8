"""ImageNet's classes, which data sets name by WordNet synset, such as n01440764. The lists come with timm."""

import re
from collections.abc import Sequence
from typing import Any

SYNSET = re.compile(r"n\d{8}")


def imagenet_labels(classes: int) -> tuple[str, ...] | None:
    """The labels of the edition of ImageNet that has this many classes, if there is one."""
    edition = _edition(classes)
    return edition and tuple(map(edition.index_to_description, range(classes)))


def synset_words(synsets: Sequence[str]) -> list[list[str]]:
    """The synonyms that each synset stands for, such as "tench" and "Tinca tinca"; none for an unknown synset."""
    words = _edition(21_843).label_descriptions(as_dict=True)
    return [words[synset].split(", ") if synset in words else [] for synset in synsets]


def synset_indices(classes: int, labels: Sequence[str] | None) -> dict[str, int]:
    """Each synset's class index, for a network whose classes are ImageNet's in the standard order; otherwise empty.

    A network with as many classes as an edition of ImageNet is taken to be for it, unless its `labels` disagree.
    """
    first = int(classes == 1001)  # Networks that come from TensorFlow have a background class first.
    if (edition := _edition(classes - first)) is None:
        return {}
    indices = {synset: first + index for index, synset in enumerate(edition.label_names())}
    if labels is None:
        return indices

    def agrees(synset: str) -> bool:
        label = labels[indices[synset]].casefold().replace("_", " ")
        return any(word in label for word in (synset, *edition.label_name_to_description(synset).lower().split(", ")))

    # Libraries spell the labels in their own ways, so some differ even when the order is the standard one.
    return indices if sum(map(agrees, indices)) > len(indices) / 2 else {}


def _edition(classes: int) -> Any:
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset  # timm takes seconds to import.

    name = infer_imagenet_subset({"num_classes": classes})
    return ImageNetInfo(name) if name else None
