"""The plan as CUDA graphs: one launch a batch, where a small network otherwise waits on Python for every kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .staged import Staged

_BATCH_SIZES = (64, 32, 16, 8, 4, 2, 1)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    pixels: Tensor
    logits: Tensor


class CudaGraphs:
    name = "cuda-graphs"

    def __init__(self, staged: Staged, image_shape: tuple[int, ...]) -> None:
        self._staged = staged  # The graphs read its weights and masks.
        most = max(staged.chunking.pass_images, 1)
        pool = torch.cuda.graph_pool_handle()  # They run one at a time, so the largest one's memory serves them all.
        with torch.cuda.device(staged.device):
            self._graphs = {
                size: _capture(staged, torch.zeros(size, *image_shape, dtype=torch.uint8, device=staged.device), pool)
                for size in _BATCH_SIZES
                if size <= most
            }

    def __call__(self, pixels: Tensor) -> Tensor:
        logits = []
        for images in pixels.pin_memory().split(max(self._graphs)):
            captured = self._graphs[min(size for size in self._graphs if size >= len(images))]
            captured.pixels[: len(images)].copy_(images, non_blocking=True)
            captured.graph.replay()
            logits.append(captured.logits[: len(images)].clone())
        return logits[0] if len(logits) == 1 else torch.cat(logits)


def _capture(run: Callable[[Tensor], Tensor], pixels: Tensor, pool: "torch.cuda._POOL_HANDLE") -> _Captured:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # cuDNN chooses its kernels on the first call, which must not be recorded.
        run(pixels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        logits = run(pixels)
    return _Captured(graph, pixels, logits)
