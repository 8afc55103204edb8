"""Build the network that a card names."""

import importlib
import importlib.util
import operator
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..errors import ModelError

TIMM_PREFIX = "timm/"


@dataclass(frozen=True)
class Factory:
    """How a card builds its network."""

    architecture: str
    """`file.py:factory`, `package.module:factory` or `timm/NAME`."""
    arguments: Mapping[str, Any]
    loads_weights: bool = False
    """Whether the factory returns a trained network, so that the card names no weights."""

    def build(self, folder: Path) -> nn.Module:
        """Nothing is downloaded, unless the factory itself does so."""
        network = self._call(folder)
        if self.loads_weights:  # A second network shows whether the factory leaves any weights at random values.
            again = self._call(folder).state_dict()
            for name, tensor in network.state_dict().items():
                if nn.parameter.is_lazy(tensor) or not torch.equal(tensor, again[name]):
                    raise ModelError(
                        f"the card names no `weights`, and {self.architecture} leaves {name} at random values; name "
                        f"the file of weights, or make the factory load them"
                    )
        return network

    def _call(self, folder: Path) -> nn.Module:
        where, _, name = self.architecture.rpartition(":")
        if not where and not self.architecture.startswith(TIMM_PREFIX):
            raise ModelError(
                f"architecture {self.architecture!r} must be FILE.py:FACTORY, PACKAGE.MODULE:FACTORY or timm/NAME"
            )
        try:
            if where:
                with _importable((folder / where).parent, folder, Path.cwd()):
                    network = operator.attrgetter(name)(_import(where, folder))(**self.arguments)
            else:
                import timm

                network = timm.create_model(name.removeprefix(TIMM_PREFIX), **self.arguments)
        except (Exception, SystemExit) as error:  # The user's code may raise anything, or parse the command line.
            hint = "; every key below [arguments] in the card goes to it" * ("keyword argument" in str(error))
            raise ModelError(f"cannot build {self.architecture}: {type(error).__name__}: {error}{hint}") from error
        if not isinstance(network, nn.Module):
            raise ModelError(f"{self.architecture} returned a {type(network).__name__}, not a torch.nn.Module")
        return network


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
    """Search the user's folders first while their code is imported, and last afterwards, so they hide no package."""
    names = [str(folder.resolve()) for folder in folders]
    sys.path[:0] = names
    try:
        yield
    finally:
        for name in names:
            sys.path.remove(name)
        sys.path += [name for name in dict.fromkeys(names) if name not in sys.path]
