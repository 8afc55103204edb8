"""Write a loaded model as a folder with a card, which loads without the original folder or the hub."""

import shutil
import sys
from pathlib import Path
from types import ModuleType

from safetensors.torch import save

from ..errors import ModelError
from .card import CARD_NAME, Card, preprocessing_keys, write_card
from .model import Model
from .networks import Factory

_WEIGHTS, _LABELS = "weights.safetensors", "labels.txt"


def save_model(model: Model, folder: Path, quantization: str | None = None) -> None:
    """`quantization` names a file that the caller has written in `folder`.

    The card is written last, so a folder that has a card is complete.
    """
    if model.factory is None:
        raise ModelError(f"{model.name} was not loaded from a card or from the hub, so it cannot be saved")
    folder.mkdir(parents=True, exist_ok=True)
    # Cloning separates tied weights, which safetensors would refuse.
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in model.network.state_dict().items()}
    (folder / _WEIGHTS).write_bytes(save(weights))
    if model.has_label_names:
        (folder / _LABELS).write_text("".join(f"{label}\n" for label in model.labels), encoding="utf-8")
    card = Card(
        architecture=_copy_code(model.factory, model.folder, folder) if model.folder else model.factory.architecture,
        arguments=dict(model.factory.arguments),
        weights=_WEIGHTS,
        labels=_LABELS if model.has_label_names else None,
        output=model.output,
        quantization=quantization,
        **preprocessing_keys(model.preprocessing),
    )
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
