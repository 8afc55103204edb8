"""Read a file of weights without running any code that it names, and say what a file is if it holds no weights."""

import io
import pickle
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file

from ..errors import ModelError

_EXPORT_SUFFIXES = {
    **dict.fromkeys((".onnx", ".ort"), "an ONNX"),
    **dict.fromkeys((".h5", ".keras", ".pb", ".tflite"), "a TensorFlow"),
    **dict.fromkeys((".engine", ".plan"), "a TensorRT"),
    ".pt2": "a torch.export",
}
_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")


def refuse_exported_model(path: Path) -> None:
    """An exported graph has had its dropout removed, or fixed in a way that we cannot sample."""
    kind = _EXPORT_SUFFIXES.get(path.suffix.lower())
    if not kind and _is_torchscript(path):
        kind = "a TorchScript"
    if kind:
        raise ModelError(
            f"{path} is {kind} file, and sampling dropout needs the PyTorch network: its Python code and its state "
            f"dict, named in a model.toml. Or run this file elsewhere, start `calibserve serve --model none`, and send "
            f"its logits to /v1/recalibrate"
        )


def read_weights(path: Path) -> Any:
    """The file's tensors, in whatever containers they were saved in."""
    if not path.is_file():
        raise ModelError(f"the weights file {path} does not exist")
    with path.open("rb") as file:
        head = file.read(64)
    is_safetensors = head[8:9] == b"{" and head[5:8] == b"\0\0\0"
    if not is_safetensors and not head.startswith((b"PK", b"\x80")):
        raise ModelError(f"{path} is not a checkpoint: {_describe(head)}")
    try:
        return load_file(path) if is_safetensors else _read_pickle(path)
    except Exception as error:  # Both readers raise many kinds of exception on a damaged file.
        raise ModelError(f"cannot read the weights in {path}; the file is truncated or damaged ({error})") from error


def _read_pickle(path: Path) -> Any:
    """PyTorch's safe reader refuses a whole checkpoint for one object, such as the training script's arguments."""
    try:
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        reader = SimpleNamespace(__name__=__name__, Unpickler=_TensorsOnly, load=_TensorsOnly.read)
        return torch.load(path, "cpu", pickle_module=reader, weights_only=False)


class _TensorsOnly(pickle.Unpickler):
    """A pickle can call only what `find_class` returns. This one imports nothing, and builds only tensors and dicts."""

    @classmethod
    def read(cls, file: io.BufferedReader, **options: Any) -> Any:
        return cls(file, **options).load()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return partial(getattr(torch._utils, name))  # The wrapper keeps the pickle from changing the function.
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type("Ignored", (_Ignored,), {})


class _Ignored(dict[Any, Any]):
    """Stands in for every other class and function. It keeps a mapping's items, since weights may be among them."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __call__(self, *_: Any) -> "_Ignored":
        return _Ignored()

    __setstate__ = append = extend = add = __call__


def _is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def _describe(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull` to fetch the weights"
    if head.lstrip().startswith(b"<"):
        return "it is a web page, so the download probably failed"
    return f"{f'it begins {head[:24]!r}' if head else 'it is empty'}; give a file from torch.save, or safetensors"
