"""Write a loaded model as a folder with a card, which loads without the original folder or the hub."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from safetensors.torch import save
from torch import nn

from ..errors import ModelError
from .card import CARD_NAME, Card, preprocessing_keys, write_card
from .model import Model
from .networks import Factory

WEIGHTS_NAME, LABELS_NAME = "weights.safetensors", "labels.txt"


def save_model(model: Model, folder: Path, quantization: str | None = None) -> None:
    """`quantization` names a file that the caller has written in `folder`."""
    if model.factory is None:
        raise ModelError(f"{model.name} was not loaded from a card or from the hub, so it cannot be saved")
    folder.mkdir(parents=True, exist_ok=True)
    card = Card(
        architecture=_copy_code(model.factory, model.folder, folder) if model.folder else model.factory.architecture,
        arguments=dict(model.factory.arguments),
        weights=WEIGHTS_NAME,
        labels=LABELS_NAME if model.has_label_names else None,
        output=model.output,
        quantization=quantization,
        **preprocessing_keys(model.preprocessing),
    )
    write_folder(folder, card, model.network, model.labels)


def write_folder(folder: Path, card: Card, network: nn.Module, labels: Sequence[str]) -> None:
    """The card is written last, so a folder that has a card is complete."""
    # Cloning separates tied weights, which safetensors would refuse.
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in network.state_dict().items()}
    (folder / WEIGHTS_NAME).write_bytes(save(weights))
    if card.labels:
        (folder / LABELS_NAME).write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")
    write_card(card, folder / CARD_NAME)


def _copy_code(factory: Factory, source: Path, folder: Path) -> str:
    """Copy the Python files that were imported from the card's folder, and return the new card's `architecture`.

    Code that depends on its surroundings is not copied, and the new card gives its whole path instead. That is code
    outside the card's folder or in a package around it, and a factory that loads its own weights.
    """
    source = source.resolve()
    where, _, name = factory.architecture.rpartition(":")
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    files = {Path(file) for module in modules if (file := vars(module).get("__file__"))}
    if where.endswith(".py"):
        files.add(code := (source / where).resolve())
        if factory.loads_weights or not code.is_relative_to(source) or (source / "__init__.py").exists():
            return f"{code}:{name}"
        where = code.relative_to(source).as_posix()
    for file in [file.relative_to(source) for file in files if file.is_relative_to(source) and file.is_file()]:
        if "site-packages" not in file.parts:  # The folder may hold a virtual environment.
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, folder / file)
    return f"{where}:{name}" if where else name
