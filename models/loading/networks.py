"""Build the network that a card names, and load its weights as people save them."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import ModelError

TIMM_PREFIX = "timm/"

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "net")
# Added to every key by DataParallel, torch.compile and Lightning.
_PREFIXES = ("module.", "_orig_mod.", "model.")


def build_network(architecture: str, arguments: Mapping[str, Any], folder: Path) -> nn.Module:
    """From `file.py:factory`, `package.module:factory` or `timm/NAME`. Nothing is downloaded."""
    where, _, name = architecture.rpartition(":")
    if not where and not architecture.startswith(TIMM_PREFIX):
        raise ModelError(f"architecture {architecture!r} must be FILE.py:FACTORY, PACKAGE.MODULE:FACTORY or timm/NAME")
    try:
        if where:
            with _importable((folder / where).parent, folder, Path.cwd()):
                network = getattr(_import(where, folder), name)(**arguments)
        else:
            import timm

            network = timm.create_model(architecture.removeprefix(TIMM_PREFIX), pretrained=False, **arguments)
    except Exception as error:  # The user's code may raise anything.
        raise ModelError(f"cannot build {architecture}: {type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise ModelError(f"{architecture} returned a {type(network).__name__}, not a torch.nn.Module")
    return network


def load_weights(network: nn.Module, path: Path) -> None:
    state = _read(path)
    while isinstance(state, Mapping) and (inner := [k for k in _WRAPPER_KEYS if isinstance(state.get(k), Mapping)]):
        state = state[inner[0]]
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ModelError(f"{path} holds no state dict, bare or under one of {', '.join(_WRAPPER_KEYS)}")
    wanted = network.state_dict()
    while not state.keys() & wanted.keys() and (prefix := _shared_prefix(state)):
        state = {key.removeprefix(prefix): value for key, value in state.items()}

    problems = {
        "missing": [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key} {list(state[key].shape)} for {list(value.shape)}"
            for key, value in wanted.items()
            if key in state and not nn.parameter.is_lazy(value) and state[key].shape != value.shape
        ],
        "not finite": [key for key, value in state.items() if value.isnan().any()],
    }
    if found := [f"{len(keys)} {kind}: {', '.join(keys[:5])}" for kind, keys in problems.items() if keys]:
        raise ModelError(f"{path} does not fit the architecture; check the card's [arguments]. {'; '.join(found)}")
    network.load_state_dict(state, strict=False)


def _read(path: Path) -> Any:
    if not path.is_file():
        raise ModelError(f"the weights file {path} does not exist")
    try:
        return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except UnpicklingError:
        raise ModelError(
            f"{path} holds more than tensors, so loading it could run code; save the weights alone, with "
            f"torch.save(model.state_dict(), FILE)"
        ) from None
    except Exception as error:  # Both readers raise many kinds on a damaged file.
        raise ModelError(f"cannot read the weights in {path}: {error}") from error


def _shared_prefix(state: Mapping[str, Tensor]) -> str | None:
    return next((each for each in _PREFIXES if state and all(key.startswith(each) for key in state)), None)


def _import(where: str, folder: Path) -> ModuleType:
    if not where.endswith(".py"):
        return importlib.import_module(where)
    path = (folder / where).resolve()
    if package := [parent for parent in path.parents if (parent / "__init__.py").exists()]:
        # Its relative imports work only if it is imported as part of its package.
        root = package[-1].parent
        with _importable(root):
            return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    spec = importlib.util.spec_from_file_location(f"calibserve_card_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _importable(*folders: Path) -> Iterator[None]:
    """The user's folders come first while their code is imported, and last afterwards, so as to shadow nothing."""
    names = [str(folder.resolve()) for folder in folders]
    sys.path[:0] = names
    try:
        yield
    finally:
        for name in names:
            sys.path.remove(name)
        sys.path += [name for name in dict.fromkeys(names) if name not in sys.path]
