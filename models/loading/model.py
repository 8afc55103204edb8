"""From what `--model` says to a network with its preprocessing, labels and fingerprint."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import nn

from ..errors import ModelError
from ..images.preprocessing import Preprocessing
from .card import CARD_NAME, read_card, read_labels
from .classifier import Classifier, count_classes
from .networks import TIMM_PREFIX, build_network, load_weights

BUNDLED = Path(__file__).parents[1] / "bundled"


@dataclass(frozen=True)
class Model:
    name: str
    network: nn.Module
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    aliases: Mapping[str, int] = field(default_factory=dict)
    """Other names that a class's folder may have."""
    folder: Path | None = None

    @property
    def has_label_names(self) -> bool:
        return self.labels != numbered(len(self.labels))

    def fingerprint(self, added_dropout: float | None = None) -> str:
        """A digest of what decides the logits' distribution. Names, file formats and the seed play no part.

        Stored calibrations are tied to it, so its recipe is part of the stored format.
        """
        later = (("crop_rounding", "even"), ("channel_order", "RGB"))
        settings = dict(item for item in asdict(self.preprocessing).items() if item not in later)
        digest = hashlib.sha256(json.dumps([settings, added_dropout], sort_keys=True).encode())
        for name, tensor in sorted(self.network.state_dict().items()):
            if tensor.is_floating_point():
                digest.update(name.encode())
                digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy())
        return digest.hexdigest()[:32]


def load_model(name: str | None = None) -> Model:
    """The bundled model, a folder with a card, a card itself, or `timm/NAME` from the Hugging Face hub."""
    path = BUNDLED if name is None else Path(name).expanduser()
    if path.exists():
        return _from_card(path / CARD_NAME if path.is_dir() else path)
    if name and name.startswith(TIMM_PREFIX):
        return _from_hub(name)
    raise ModelError(f"there is no folder {name}; --model takes a folder with a {CARD_NAME}, timm/NAME, or none")


def _from_card(path: Path) -> Model:
    if path.suffix != ".toml":
        raise ModelError(f"{path} is not a card; write a {CARD_NAME} beside it, and give --model that folder")
    card, folder = read_card(path), path.parent
    network = build_network(card.architecture, card.arguments, folder)
    load_weights(network, folder / card.weights)
    classes = count_classes(Classifier(network.float().cpu(), card.preprocessing))
    labels = read_labels(folder / card.labels, classes) if card.labels else numbered(classes)
    return Model(card.name or folder.resolve().name, network, card.preprocessing, labels, folder=folder)


def _from_hub(name: str) -> Model:
    import timm
    from timm.data.config import resolve_model_data_config
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    try:
        network = timm.create_model(f"hf-hub:{name}", pretrained=True)
    except Exception as error:  # The hub client and timm raise many kinds.
        raise ModelError(f"cannot load {name} from the Hugging Face hub: {error}") from error
    config = resolve_model_data_config(network)
    _, size, width = config["input_size"]
    if size != width or config["crop_mode"] not in ("center", "squash"):
        raise ModelError(f"{name} wants an oblong or padded input; write a {CARD_NAME} that says how to crop for it")
    preprocessing = Preprocessing(
        size,
        tuple(config["mean"]),
        tuple(config["std"]),
        resize=math.floor(size / min(config["crop_pct"], 1)),
        mode="crop" if config["crop_mode"] == "center" else "stretch",
        interpolation=config["interpolation"],
    )
    classes = count_classes(Classifier(network, preprocessing))
    if names := getattr(network, "pretrained_cfg", {}).get("label_names"):
        return Model(name, network, preprocessing, tuple(names))
    if subset := infer_imagenet_subset(network):
        info = ImageNetInfo(subset)
        labels = tuple(info.index_to_description(index) for index in range(classes))
        return Model(name, network, preprocessing, labels, {synset: i for i, synset in enumerate(info.label_names())})
    return Model(name, network, preprocessing, numbered(classes))


def numbered(classes: int) -> tuple[str, ...]:
    return tuple(map(str, range(classes)))
