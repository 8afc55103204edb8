"""Load a Hugging Face transformers classifier, with its labels and an equivalent of its image processor."""

import json
import re
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from ..errors import ModelError
from ..images.preprocessing import Interpolation, Normalise, Preprocessing, ResizeMode, as_size
from .networks import Factory
from .pretrained import Pretrained

# The most that our pixels may differ from the processor's on average, in levels of 255. Rounding accounts for less.
_TOLERANCE = 1.0


def load_transformers(source: str | Path) -> Pretrained:
    transformers = _import_transformers()
    network, report = transformers.AutoModelForImageClassification.from_pretrained(
        source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked")):
        raise ModelError(f"{source} has no weights for {missing[0]}, so it is not a trained classifier; fine-tune it")
    config = network.config
    if config.problem_type == "regression" or (config.num_labels > 1 and "multi" in (config.problem_type or "")):
        raise ModelError(f"{source} is for {config.problem_type}, and we need a model that gives each image one class")
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    has_names = len(labels) > 1 and not all(re.fullmatch(r"LABEL_\d+", label) for label in labels)
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    factory = Factory(f"{__name__}:build", {"config": config.to_json_string()})
    return Pretrained(network, _imitate(processor, source), labels if has_names else None, factory)


def build(config: str) -> nn.Module:
    """The factory that a saved card names. `config` is the text of the model's config.json."""
    transformers = _import_transformers()
    settings = transformers.AutoConfig.for_model(**json.loads(config))
    return cast(nn.Module, transformers.AutoModelForImageClassification.from_config(settings))


def _import_transformers() -> Any:
    if find_spec("transformers") is None:
        raise ModelError("this model needs the transformers library; run pip install transformers")
    transformers = import_module("transformers")
    transformers.logging.disable_progress_bar()
    return transformers


def _imitate(processor: Any, source: str | Path) -> Preprocessing:
    """Each family of models reads its processor's settings in its own way, so we go by what the processor does."""

    def process(image: Image.Image) -> NDArray[np.float32]:
        return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0])

    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    pictures = [Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC) for size in ((421, 300), (300, 517))]
    expected = [process(picture) for picture in pictures]

    def difference(candidate: Preprocessing) -> float:
        pixels = torch.from_numpy(np.stack([candidate(picture) for picture in pictures]))
        return float(abs(Normalise(candidate)(pixels).numpy() - expected).mean() * 255 * max(candidate.std))

    if expected[0].shape == expected[1].shape and len(expected[0]) == 3:
        black, white, red = (process(Image.new("RGB", (64, 64), name))[:, 0, 0] for name in ("black", "white", "red"))
        best = min(_candidates(processor, expected[0].shape, black, white, red), key=difference)
        if difference(best) <= _TOLERANCE:
            return best
    raise ModelError(f"{source} prepares images in a way that we cannot reproduce; write a model.toml for it")


def _candidates(processor: Any, shape: tuple[int, ...], black: Any, white: Any, red: Any) -> Iterator[Preprocessing]:
    """The normalisation follows from what plain colours become. The ways of resizing are those that processors use."""
    is_reversed = bool(red[2] > black[2])
    black, white = (colour[:: -1 if is_reversed else 1].astype(float) for colour in (black, white))
    std = 1 / (white - black)
    normalisation = [tuple((values.round(5) + 0.0).tolist()) for values in (-black * std, std)]
    _, height, width = shape
    size = dict(processor.size)
    stated = [size.get(side) or size.get("shortest_edge") or height for side in ("height", "width")]
    shares = (1, getattr(processor, "crop_pct", None) or 1, 224 / 256)
    resizes = dict.fromkeys(as_size(int(stated[0] / share), int(stated[1] / share)) for share in shares)
    modes: tuple[ResizeMode, ...] = ("crop", "stretch")
    stated_filter = cast(Interpolation, Image.Resampling(processor.resample).name.lower())
    for resize, mode in product(resizes, modes):
        yield Preprocessing(
            as_size(height, width),
            normalisation[0],
            normalisation[1],
            resize,
            mode,
            stated_filter,
            crop_rounding="down",
            channel_order="BGR" if is_reversed else "RGB",
        )
