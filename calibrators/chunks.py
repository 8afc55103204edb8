"""Work through an array a few rows at a time, so that temporary arrays stay small enough for the processor's cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .backend import A, namespace
from .cores import side_by_side

# glibc returns freed memory to the kernel once it exceeds twice the largest block (up to 32 MiB) that was ever freed.
# Every chunk would then have to fault its temporary arrays back in, which is up to four times slower. Freeing one large
# block now raises that limit.
torch.empty(30 * 2**20, dtype=torch.uint8)


def in_chunks(work: Callable[[slice], Sequence[A]], array: A) -> Sequence[A]:
    """Call `work` for each chunk of the array's rows, and join the arrays that it returns.

    Results are copied into place at once, because keeping the pieces would fragment the heap.
    """
    size = chunk_rows(array)
    first: Sequence[Any] = work(slice(0, size))
    if size >= len(array):
        return first
    joined = [_with_rows(piece, len(array)) for piece in first]

    @torch.inference_mode()  # If the caller is in inference mode, other threads can write to `joined` only in it too.
    def fill(start: int) -> None:
        rows = slice(start, start + size)
        for whole, part in zip(joined, work(rows) if start else first, strict=True):
            whole[rows] = part

    starts = range(0, len(array), size)
    if _is_on_cpu(array) and len(starts) > 2 * torch.get_num_threads() > 2:
        side_by_side(fill, starts)
    else:
        for start in starts:
            fill(start)
    return joined


def chunk_rows(array: A) -> int:
    """How many rows to work on at once."""
    if math.prod(array.shape) <= 2**20:  # Splitting so few values costs more in calls than it saves in cache misses.
        return max(1, len(array))
    return max(1, (2**18 if _is_on_cpu(array) else 2**26) // math.prod(array.shape[1:]))


def _is_on_cpu(array: A) -> bool:
    return not isinstance(array, Tensor) or array.is_cpu


def _with_rows(part: Any, rows: int) -> Any:
    """An uninitialised array like `part`, with this many rows."""
    return namespace(part).empty((rows, *part.shape[1:]), dtype=part.dtype, device=part.device)
