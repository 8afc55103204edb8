"""From what `--model` says to a network with its preprocessing, labels and fingerprint."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn

from ..errors import ModelError
from ..images.preprocessing import Preprocessing
from .card import CARD_NAME, Card, read_card, read_labels
from .checkpoints import load_weights
from .hub import CONFIG_NAME, load_pretrained
from .inspection import inspect_network
from .networks import TIMM_PREFIX, Factory
from .outputs import OutputKey
from .weight_files import refuse_exported_model

BUNDLED = Path(__file__).parents[1] / "bundled"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# These settings came after the first stored fingerprints, so they count only when they have another value.
_UNHASHED_SETTINGS = (("crop_rounding", "even"), ("channel_order", "RGB"))


@dataclass(frozen=True)
class Model:
    name: str
    network: nn.Module
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    has_label_names: bool = True
    """False if nothing names the classes, so that `labels` holds only their numbers."""
    folder: Path | None = None
    factory: Factory | None = None
    """How to build the network again, without its weights."""
    output: OutputKey | None = None
    """Which of the network's outputs is the logits, if it is not the usual one."""
    quantization: Path | None = None
    """The file that makes this an int8 model."""

    def fingerprint(self, added_dropout: float | None = None) -> str:
        """A digest of everything that decides the logits' distribution. Names, file formats and the seed play no part.

        Stored calibrations are tied to it, so its recipe is part of the stored format.
        """
        settings = dict(item for item in asdict(self.preprocessing).items() if item not in _UNHASHED_SETTINGS)
        digest = hashlib.sha256(json.dumps([settings, added_dropout], sort_keys=True).encode())
        for name, tensor in sorted(self.network.state_dict().items()):
            if tensor.is_floating_point():
                digest.update(name.encode())
                digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy())
        if self.output is not None:
            digest.update(f"output {self.output}".encode())
        if self.quantization:
            digest.update(self.quantization.read_bytes())
        return digest.hexdigest()[:32]


def load_model(name: str | None = None) -> Model:
    """Load the bundled model, a card or its folder, or a timm or transformers model from a folder or from the hub."""
    path = BUNDLED if name is None else Path(name).expanduser()
    if path.suffix == ".toml" and path.is_file():
        return _from_card(path)
    if (path / CARD_NAME).exists():
        return _from_card(path / CARD_NAME)
    if (path / CONFIG_NAME).exists():
        return _from_pretrained(path.resolve().name, path)
    if path.exists():
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            refuse_exported_model(file)
        if path.is_dir():
            raise ModelError(f"{path} has no {CARD_NAME}, and no {CONFIG_NAME} from timm or transformers; write a card")
        raise ModelError(f"{path} is not a card; write a {CARD_NAME} beside it, and give --model that folder")
    # A mistyped path within a folder that exists is not looked up on the hub.
    if name and _HUB_NAME.fullmatch(name) and (name.startswith(TIMM_PREFIX) or not path.parent.exists()):
        return _from_pretrained(name, None)
    raise ModelError(
        f"there is no folder {name}; --model takes a folder with a {CARD_NAME}, a hub name such as "
        f"microsoft/resnet-50, or none"
    )


def numbered(classes: int) -> tuple[str, ...]:
    return tuple(map(str, range(classes)))


def _from_card(path: Path) -> Model:
    card, folder = read_card(path), path.parent
    factory = Factory(card.architecture, card.arguments, loads_weights=card.weights is None)
    network = factory.build(folder)
    if card.weights is not None:
        load_weights(network, folder / card.weights, card.weights_key)
    names = read_labels(folder / card.labels) if card.labels else None
    classes, output = inspect_network(network, card.preprocessing, card.output, _stated_classes(card, names))
    if names is not None and len(names) != classes:
        raise ModelError(
            f"{folder / str(card.labels)} has {len(names)} labels and the network has {classes} classes; give one "
            f"label a line for every class, with no heading"
        )
    quantization = folder / card.quantization if card.quantization else None
    if quantization and not quantization.is_file():
        raise ModelError(f"the quantization file {quantization} does not exist")
    name, labels = card.name or folder.resolve().name, names or numbered(classes)
    return Model(name, network, card.preprocessing, labels, bool(names), folder, factory, output, quantization)


def _stated_classes(card: Card, names: tuple[str, ...] | None) -> int | None:
    """The class count that the labels or the factory's arguments suggest."""
    counts = [value for key, value in card.arguments.items() if key.endswith("classes") and isinstance(value, int)]
    return len(names) if names else max(counts[0], 2) if len(counts) == 1 else None


def _from_pretrained(name: str, folder: Path | None) -> Model:
    network, preprocessing, names, factory = load_pretrained(folder or name)
    classes, output = inspect_network(network, preprocessing)
    if names and len(names) != classes:
        raise ModelError(f"the {CONFIG_NAME} of {name} has {len(names)} labels, and the network has {classes} classes")
    return Model(name, network, preprocessing, names or numbered(classes), bool(names), folder, factory, output)
