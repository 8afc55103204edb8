"""Load a timm model with the preprocessing and labels that were saved beside it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..images.preprocessing import Preprocessing, ResizeMode, as_size
from .imagenet import imagenet_labels
from .networks import TIMM_PREFIX, Factory
from .pretrained import Pretrained

_MODES: dict[str, ResizeMode] = {"center": "crop", "squash": "stretch", "border": "pad"}


def load_timm(source: str | Path, config: Mapping[str, Any]) -> Pretrained:
    import timm
    from timm.data.config import resolve_model_data_config

    network: Any = timm.create_model(
        f"{'local-dir' if isinstance(source, Path) else 'hf-hub'}:{source}", pretrained=True
    )
    saved, data = network.pretrained_cfg, resolve_model_data_config(network)
    _, height, width = data["input_size"]
    preprocessing = Preprocessing(
        as_size(height, width),
        tuple(data["mean"]),
        tuple(data["std"]),
        resize=as_size(math.floor(height / data["crop_pct"]), math.floor(width / data["crop_pct"])),
        mode=_MODES[data["crop_mode"]],
        interpolation=data["interpolation"],
    )
    arguments = {name: value for name, value in (config.get("model_args") or {}).items() if value is not None}
    arguments |= {"num_classes": network.num_classes, "pretrained_cfg_overlay": {"input_size": data["input_size"]}}
    labels = _in_class_order(saved.get("label_names"), network.num_classes) or imagenet_labels(network.num_classes)
    return Pretrained(network, preprocessing, labels, Factory(TIMM_PREFIX + config["architecture"], arguments))


def _in_class_order(names: Any, classes: int) -> tuple[str, ...]:
    """From a list, or from a dictionary that maps indices to names or names to indices."""
    if not names or not isinstance(names, Mapping):
        return tuple(map(str, names or ()))
    if all(isinstance(value, int) for value in names.values()):
        names = {index: name for name, index in names.items()}
    by_index = {int(index): str(name) for index, name in names.items()}
    return tuple(by_index.get(index, str(index)) for index in range(max(classes, max(by_index) + 1)))
