"""Turn the arrays that people have into checked logits [N, L, C] and labels [N]."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..chunks import chunk_rows
from ..class_names import find_classes
from ..errors import DataError

Array: TypeAlias = ArrayLike | Tensor

# This is above the largest float16. Beyond it, float32 loses the differences between logits that decide probabilities.
MAX_LOGIT = 1e5
# Probabilities that were saved in float16, or to a few decimals, add up to 1 this closely.
_SUM_TOLERANCE = 0.01


class Logits(NamedTuple):
    values: Tensor
    """float32 [N, L, C]"""
    normalised: bool
    """Whether these are log-probabilities. A softmax removes any constant that was added to a whole row."""


def as_logits(array: Array) -> Logits:
    """Check [N, L, C] or [N, C] logits. Probabilities and percentages are recognised and turned into logarithms."""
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
    if 0 <= low < high <= 100 or 0 <= low == high < 1:
        sums = torch.cat([chunk.sum(-1) for chunk in chunks])
        for total, what in ((1, "probabilities"), (100, "percentages")):
            # Rounding can leave a single row further from the total than the rows are on average.
            if high > total or not _near(sums.mean() / total, 1) or not _near(sums / total, 1, 5 * _SUM_TOLERANCE):
                continue
            if low > 0:
                return Logits(values.div(total).log_(), normalised=True)
            if any(chunk.remainder(total).any() for chunk in chunks):  # Rows such as (1, 0, 0) are taken as logits.
                raise DataError(
                    f"these are {what}, and row {_first_row(values.amin((1, 2)) == 0)} holds an exact zero. A "
                    f"probability of 0 has no finite logit; save the logits from before the softmax instead"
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
    """Class indices from integers, whole floats, a column, one-hot rows, or names that are listed in `names`."""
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
    """A flat array of float64 numbers or of names, not yet checked against the classes."""
    labels = _as_array(array, "labels")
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
    """The result shares memory with `array` where it can."""
    if isinstance(array, Tensor):
        if array.is_complex() or array.layout != torch.strided:
            raise DataError(f"{what} must be a dense tensor of real numbers")
        return array.detach()
    values = _as_array(array, what)
    if values.dtype.kind not in "iuf":
        raise DataError(f"{what} must be numbers, with no text and none missing")
    with warnings.catch_warnings(action="ignore"):  # Overflow is reported by row, and we never write to the tensor.
        return torch.from_numpy(np.asarray(values, np.float32, order="C"))


def _as_array(array: Any, what: str) -> NDArray[Any]:
    first = array
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, Tensor):  # NumPy cannot convert a tensor that requires grad, is on a GPU or is bfloat16.
        if isinstance(array, Tensor):
            return as_tensor(array, what).float().cpu().numpy()
        array = [_as_array(each, what) for each in array]
    try:
        return np.asarray(array)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        hint = "; join a list of batches with torch.cat" if isinstance(first, Tensor) else ""
        raise DataError(f"{what} must be a regular array, with every row of one length{hint}") from None


def _from_names(labels: NDArray[Any], names: Sequence[str] | None) -> NDArray[np.float64]:
    distinct, inverse = np.unique(np.char.strip(labels), return_inverse=True)
    numbers = find_classes(distinct.tolist(), names or ())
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


def _near(values: Tensor, target: float, tolerance: float = _SUM_TOLERANCE) -> bool:
    return bool((values - target).abs().max() < tolerance)


def _first_row(mask: Tensor) -> int:
    return int(mask.nonzero()[0])
