"""Turn the arrays that people have into checked logits [N, L, C] and labels [N]."""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..chunks import chunk_rows
from ..errors import DataError

Array: TypeAlias = ArrayLike | Tensor

# Covers all of float16. Past it, float32 cannot hold the differences between logits that decide probabilities.
MAX_LOGIT = 1e5
# Probabilities saved in float16, or to a few decimals, sum to 1 this closely.
_SUM_TOLERANCE = 0.01


class Logits(NamedTuple):
    values: Tensor
    """float32 [N, L, C]"""
    normalised: bool
    """Whether these are log-probabilities, from which each row's offset is lost."""


def as_logits(array: Array) -> Logits:
    """Check [N, L, C] or [N, C] logits. Probabilities are recognised, and give their logarithms."""
    values = as_tensor(array, "logits")
    if values.ndim == 2:
        values = values.unsqueeze(1)
    if values.ndim != 3 or 0 in values.shape:
        raise DataError(f"logits must be [rows, passes, classes] or [rows, classes], not {list(values.shape)}")
    if values.shape[2] == 1:
        raise DataError("there is one logit a row; for a sigmoid output z, give the two classes' logits (0, z)")
    values = values.float().contiguous()
    low, high = (bound.item() for bound in values.aminmax())
    if not -MAX_LOGIT <= low <= high <= MAX_LOGIT:
        row = _first_row(~(values.abs().amax((1, 2)) <= MAX_LOGIT))
        raise DataError(f"logits row {row} (counting from 0) holds NaN, infinity or a value beyond ±{MAX_LOGIT:,.0f}")

    chunks = values.split(chunk_rows(values))
    if low >= 0 and high <= 1 and all(_near(chunk.sum(-1), 1) for chunk in chunks):
        if low > 0:
            return Logits(values.log(), normalised=True)
        if any(chunk.frac().any() for chunk in chunks):  # Nothing but 0 and 1 is someone's logits, typed to try us.
            raise DataError(
                f"these are probabilities, and row {_first_row(values.amin((1, 2)) == 0)} holds an exact zero, which "
                f"no logit gives and no floor repairs; save the logits from before the softmax"
            )
    return Logits(values, high <= _SUM_TOLERANCE and all(_near(chunk.logsumexp(-1), 0) for chunk in chunks))


def as_rows(array: Array, what: str) -> Tensor:
    """Check a table that has one row of finite numbers for each image, and return it as float32."""
    values = as_tensor(array, what).float().contiguous()
    if values.ndim != 2:
        raise DataError(f"{what} must have one row for each image, not the shape {list(values.shape)}")
    if (broken := ~values.isfinite().all(1)).any():
        raise DataError(f"{what} row {_first_row(broken)} (counting from 0) holds NaN or infinity")
    return values


def as_labels(array: Array, classes: int, names: Sequence[str] | None = None) -> Tensor:
    """From integers, whole floats, a column, one-hot rows, or the class names in `names`."""
    labels = as_label_array(array)
    if labels.dtype.kind == "U":
        labels = _from_names(labels, names)
    if (broken := ~np.isfinite(labels) | (labels != np.floor(labels))).any():
        raise DataError(f"label {labels[broken][0]} in row {broken.argmax()} is not a whole number")
    if (outside := (labels < 0) | (labels >= classes)).any():
        hint = "; they look 1-based, so subtract 1" if labels.min() >= 1 and labels.max() == classes else ""
        raise DataError(f"label {labels[outside][0]:g} in row {outside.argmax()} is outside 0…{classes - 1}{hint}")
    return torch.from_numpy(labels.astype(np.int64))


def as_label_array(array: Array) -> NDArray[Any]:
    """One float64 or one name a row."""
    labels = (
        as_tensor(array, "labels").double().cpu().numpy() if isinstance(array, Tensor) else _as_array(array, "labels")
    )
    if labels.dtype.kind == "O" and all(isinstance(label, str) for label in labels.flat):
        labels = labels.astype(str)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    if labels.dtype.kind not in "biufU":
        raise DataError("labels must be all numbers or all class names, with none missing")
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.reshape(-1)
    elif labels.ndim == 2 and labels.size and labels.dtype.kind != "U":
        if (broken := ((labels == 1).sum(1) != 1) | ((labels != 0).sum(1) != 1)).any():
            raise DataError(f"labels row {broken.argmax()} is not one-hot; give one class a row")
        labels = labels.argmax(1)
    if labels.ndim != 1 or not labels.size:
        raise DataError(f"labels must be one class a row, not an array shaped {list(labels.shape)}")
    return labels if labels.dtype.kind == "U" else labels.astype(np.float64)


def as_tensor(array: Array, what: str) -> Tensor:
    """Shares memory where it can."""
    if isinstance(array, Tensor):
        if array.is_complex() or array.layout != torch.strided:
            raise DataError(f"{what} must be a dense tensor of real numbers")
        return array.detach()
    values = _as_array(array, what)
    if values.dtype.kind not in "iuf":
        raise DataError(f"{what} must be numbers, with no text and none missing")
    with warnings.catch_warnings(action="ignore"):  # Overflow is reported by row, and we never write to the tensor.
        return torch.from_numpy(np.asarray(values, np.float32, order="C"))


def _as_array(array: ArrayLike, what: str) -> NDArray[Any]:
    try:
        return np.asarray(array)
    except (ValueError, TypeError, OverflowError):
        raise DataError(f"{what} must be a regular array, with every row of one length") from None


def find_names(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Where each is in `names`, if just once: as written, or else whatever its case and Unicode composition."""

    def loosely(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    exact, loose = defaultdict(list), defaultdict(list)
    for number, name in enumerate(names):
        exact[name].append(number)
        loose[loosely(name)].append(number)
    places = (exact[name] or loose[loosely(name)] for name in wanted)
    return [found[0] if len(found) == 1 else None for found in places]


def _from_names(labels: NDArray[Any], names: Sequence[str] | None) -> NDArray[np.float64]:
    distinct, inverse = np.unique(np.char.strip(labels), return_inverse=True)
    numbers = find_names(distinct.tolist(), names or ())
    unknown = [name for name, number in zip(distinct.tolist(), numbers, strict=True) if number is None]
    if not unknown:
        return np.array(numbers, np.float64)[inverse]
    if all(name.isascii() and name.isdecimal() for name in distinct):
        return distinct.astype(np.float64)[inverse]
    if not names:
        raise DataError(
            f"labels such as {unknown[0][:80]!r} are names, and the order of the classes is not known; give class "
            f"numbers, add a `classes` array of the names, or pass --class-names"
        )
    raise DataError(f"label {unknown[0][:80]!r} names no single class; the classes begin {list(names[:3])}")


def _near(values: Tensor, target: float) -> bool:
    return bool((values - target).abs().max() < _SUM_TOLERANCE)


def _first_row(mask: Tensor) -> int:
    return int(mask.nonzero()[0])
