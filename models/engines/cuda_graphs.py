"""The plan as CUDA graphs. A batch takes one launch, where a small network would wait on Python for every kernel."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..sampling.graph_rewrites import fuse_for_cudnn
from ..sampling.graph_split import Plan
from ..sampling.masks import Masks
from ..sampling.samples import Samples, join_images
from .staged import Staged, eager

_BATCH_SIZES = (64, 32, 16, 8, 4, 2, 1)


def on_cuda_graphs(
    plan: Plan, max_elements: int, image: Tensor, dtype: torch.dtype, fused: bool, masks: Masks
) -> "CudaGraphs":
    shared, per_pass = (copy.deepcopy(stage).to(dtype) for stage in (plan.shared, plan.per_pass))
    if fused:
        fuse_for_cudnn(shared)
        fuse_for_cudnn(per_pass)
    return CudaGraphs(eager(replace(plan, shared=shared, per_pass=per_pass), masks, max_elements, dtype), image)


class _Captured(NamedTuple):
    """Replaying the graph reads `pixels` and overwrites `samples`."""

    graph: torch.cuda.CUDAGraph
    pixels: Tensor
    samples: Samples


class CudaGraphs:
    """One graph for each of a few batch sizes. A batch runs in the smallest that holds it."""

    def __init__(self, staged: Staged, image: Tensor) -> None:
        self._staged = staged  # The graphs read its weights and masks, so it must live as long as they do.
        self.batch_sizes = [size for size in _BATCH_SIZES if size <= staged.chunking.pass_images]
        # The graphs run one at a time, so the largest one's memory can serve them all. PyTorch reuses memory only
        # within a stream, so they need one stream as well as one pool.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._graphs = {
            size: _capture(staged, image.repeat(size, 1, 1, 1).to(staged.device), pool, stream)
            for size in self.batch_sizes
        }

    def __call__(self, pixels: Tensor) -> Samples:
        return join_images([self._replay(images) for images in pixels.pin_memory().split(max(self.batch_sizes))])

    def _replay(self, images: Tensor) -> Samples:
        captured = self._graphs[min(size for size in self.batch_sizes if size >= len(images))]
        captured.pixels[: len(images)].copy_(images, non_blocking=True)
        captured.graph.replay()
        return Samples(*(output[: len(images)].clone() for output in captured.samples))


def _capture(staged: Staged, pixels: Tensor, pool: "torch.cuda._POOL_HANDLE", stream: torch.cuda.Stream) -> _Captured:
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    # When a capture fails, `torch.cuda.graph` leaves its stream current. This outer block restores the caller's.
    with torch.cuda.stream(stream):
        staged(pixels)  # cuDNN chooses its kernels on the first call, which must not be recorded.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            samples = staged(pixels)
    return _Captured(graph, pixels, samples)
