"""The few operations that NumPy and torch spell differently, so that the maths is written once for both.

Fitting uses torch, which also runs on a GPU. Serving uses NumPy, whose calls cost several times less on small arrays.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

A = TypeVar("A", Tensor, NDArray[Any])
"""A tensor or a NumPy array. A function that takes one kind returns the same kind."""


def namespace(x: A) -> Any:
    """`torch` or `numpy`, for the functions that both have under one name."""
    return torch if isinstance(x, Tensor) else np


def to_numpy(x: A) -> NDArray[Any]:
    if isinstance(x, Tensor):
        return x.cpu().numpy()
    return x


def like(x: A, values: ArrayLike) -> A:
    """The values as the same kind of array as `x`, with its float type and on its device."""
    if isinstance(x, Tensor):
        return x.new_tensor(values)
    return np.asarray(values, x.dtype)


def in_float64(x: A) -> A:
    if isinstance(x, Tensor):
        return x.double()
    return np.asarray(x, np.float64)


def row_max(x: A) -> A:
    """The maximum over the last axis, which is kept with length 1."""
    if isinstance(x, Tensor):
        return x.amax(-1, keepdim=True)
    return np.asarray(x.max(-1, keepdims=True))


def log_sum_exp(x: A, axis: int = -1) -> A:
    """The axis is kept with length 1."""
    if isinstance(x, Tensor):
        return x.logsumexp(axis, keepdim=True)
    top = x.max(axis, keepdims=True)
    return np.asarray(np.log(np.exp(x - top).sum(axis, keepdims=True)) + top)


def log_softmax(x: A) -> A:
    if isinstance(x, Tensor):
        return x.log_softmax(-1)
    shifted: NDArray[Any] = x - x.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def log_sigmoid(x: A) -> A:
    if isinstance(x, Tensor):
        # This is six times faster than torch's own. Where the sigmoid underflows, x itself is the answer.
        logs = x.sigmoid().add_(torch.finfo(x.dtype).tiny).log_()
        return torch.minimum(logs, x, out=logs)
    # Below -700 the exponential would overflow, and again x itself is the answer.
    values: NDArray[Any] = np.maximum(x, -700)
    np.exp(np.negative(values, out=values), out=values)
    values += 1
    np.negative(np.log(values, out=values), out=values)
    np.minimum(values, x, out=values)
    return values


def add_scaled(total: A, x: A, factor: float) -> A:
    """Add factor·x to `total` in place, and return it."""
    if isinstance(total, Tensor):
        return total.add_(x, alpha=factor)
    total += factor * x
    return total
