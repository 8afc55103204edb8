"""Open files of arrays. The first bytes decide the format, and the sizes in a header are checked before use."""

import codecs
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pickle import UnpicklingError
from tokenize import TokenError
from typing import IO, Any, TypeAlias

import numpy as np
import pydantic_core
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..errors import DataError, TooLargeError
from .csv import read_csv

Entries: TypeAlias = Mapping[str, Callable[[], Any]]
"""A file's arrays by name, each read only when it is called."""

BARE = ""
"""The key for the only array in a file that gives it no name, such as a `.npy`."""

# Text takes about ten times its size once parsed.
MAX_TEXT_BYTES = 256 * 2**20

_CONVERT = "convert it with np.savez('validation.npz', logits=logits, labels=labels)"


def open_entries(file: IO[bytes], *, max_bytes: int | None = None, torch_files: bool = False) -> Entries:
    """`max_bytes` caps the unpacked size. `torch_files` allows a weights-only `.pt`, which is a restricted pickle."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(16)
    file.seek(0)
    if not head:
        raise DataError("the file is empty")
    if head.startswith(npy.MAGIC_PREFIX):
        return {BARE: partial(read_npy, file, size)}
    if head.startswith(b"PK"):
        return _open_zip(file, max_bytes, torch_files)
    if head[8:9] == b"{" and head[5:8] == b"\0\0\0":
        return _open_safetensors(file)
    if head.startswith(b"\x80"):
        raise DataError(f"this is a pickle, which can run code and so is never opened; {_CONVERT}")
    if size > MAX_TEXT_BYTES:
        raise DataError(f"a JSON or CSV file may have {MAX_TEXT_BYTES // 2**20} MiB at most; {_CONVERT}")
    data = file.read()
    if not data.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        return _ready(read_csv(_text(data)))
    return _ready(parse_json(data))


def read_npy(file: IO[bytes], size: int) -> NDArray[Any]:
    """One array from a stream of `size` bytes."""
    with _reading(".npy"):
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            raise DataError(
                "an array holds pickled Python objects, which can run code and so are never opened; save it with "
                ".astype(str) or .astype(float)"
            )
        length = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or not dtype.itemsize or length > size - file.tell():
            raise DataError(f"the file is truncated or damaged: it has too few bytes for an array shaped {shape}")
        # Reading in pieces avoids a second copy, and lets other threads run in between.
        data = np.empty(length, np.uint8)
        for start in range(0, length, 2**20):
            piece = data[start : start + 2**20]
            piece[:] = np.frombuffer(file.read(len(piece)), np.uint8, len(piece))
        if file.read(1):  # Reaching the end is also what makes a zip archive check its CRC.
            raise DataError(f"there are bytes after the array shaped {shape}; save one array to each .npy")
        return data.view(dtype).reshape(shape, order="F" if fortran_order else "C")


def parse_json(data: bytes) -> Any:
    """NaN and Infinity are allowed, so that a later check can name their row. Nesting stops at 200 levels."""
    try:
        return pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8), cache_strings=False)
    except ValueError as error:
        raise DataError(f"not valid UTF-8 JSON: {error}") from None


def _ready(content: Any) -> Entries:
    named = content if isinstance(content, dict) else {BARE: content}
    return {str(name): partial(named.get, name) for name in named}


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DataError("the file is not .npz, .npy or safetensors, and not JSON or CSV saved as UTF-8") from None


def _open_zip(file: IO[bytes], max_bytes: int | None, torch_files: bool) -> Entries:
    with _reading(".npz"):
        archive = zipfile.ZipFile(file)
    if any(name.endswith("data.pkl") for name in archive.namelist()):
        if not torch_files:
            raise DataError(f"this is a PyTorch file, which is a pickle and so is never opened here; {_CONVERT}")
        file.seek(0)
        with _reading("weights-only PyTorch"):
            return _ready(torch.load(file, map_location="cpu", weights_only=True))
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    if not members:
        raise DataError("this zip archive holds no .npy array; if it is an Excel workbook, save it as CSV")
    if max_bytes is not None and (unpacked := sum(member.file_size for member in members)) > max_bytes:
        raise TooLargeError(f"the file unpacks to {unpacked:,} bytes, over the limit of {max_bytes:,}; use fewer rows")

    def read(member: zipfile.ZipInfo) -> NDArray[Any]:
        # NumPy writes only these two, and zipfile does not bound the memory that the other methods use.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise DataError(f"the archive is compressed in a way that NumPy does not use; {_CONVERT}")
        with _reading(".npz"), archive.open(member) as stream:
            return read_npy(stream, member.file_size)

    return {member.filename.removesuffix(".npy"): partial(read, member) for member in members}


def _open_safetensors(file: IO[bytes]) -> Entries:
    path = file.name if isinstance(file.name, str) else f"/dev/fd/{file.fileno()}"
    with _reading("safetensors"):
        tensors = safe_open(path, "pt")
        return _ready({name: tensors.get_tensor(name) for name in tensors.keys()})  # noqa: SIM118


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except UnpicklingError:
        raise DataError(f"the file holds more than tensors, so opening it could run code; {_CONVERT}") from None
    except (
        *(ValueError, TypeError, OverflowError, SyntaxError, TokenError, EOFError, OSError, RuntimeError, MemoryError),
        *(zipfile.BadZipFile, zlib.error, SafetensorError),
    ) as error:
        raise DataError(f"not a whole {kind} file: it is truncated or damaged ({str(error)[:200]})") from error
