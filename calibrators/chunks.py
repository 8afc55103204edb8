"""Work through a stack of logits a few rows at a time, so that memory stays bounded and in cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .cores import side_by_side

# glibc returns freed memory to the kernel once it exceeds twice the largest block (up to 32 MiB) that it has seen
# freed, and every chunk would then fault its temporaries back in, at up to four times the cost. So show it one.
torch.empty(30 * 2**20, dtype=torch.uint8)


def in_chunks(work: Callable[[slice], Sequence[Tensor]], logits: Tensor) -> Sequence[Tensor]:
    """Join what `work` gives for each chunk of rows, writing into place: kept pieces would fragment the heap."""
    size = chunk_rows(logits)
    first = work(slice(0, size))
    if size >= len(logits):
        return first
    joined = [part.new_empty(len(logits), *part.shape[1:]) for part in first]

    @torch.inference_mode()  # The caller may be in it, and other threads could then not write to `joined`.
    def fill(start: int) -> None:
        rows = slice(start, start + size)
        for whole, part in zip(joined, work(rows) if start else first, strict=True):
            whole[rows] = part

    starts = range(0, len(logits), size)
    if logits.is_cpu and len(starts) > 2 * torch.get_num_threads() > 2:
        side_by_side(fill, starts)
    else:
        for start in starts:
            fill(start)
    return joined


def chunk_rows(logits: Tensor) -> int:
    """How many rows to work on at once: on a CPU, few enough that the temporaries stay in cache."""
    if logits.numel() <= 2**20:  # Splitting so few would cost more in calls than it saves in cache misses.
        return max(1, len(logits))
    return max(1, (2**18 if logits.is_cpu else 2**26) // (logits.shape[1] * logits.shape[2]))
