"""The plan compiled by OpenVINO, which has fused CPU kernels for float32, bfloat16 and int8."""
# ruff: noqa: E402

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ..sampling.graph_rewrites import pool_spatial_means
from ..sampling.graph_split import Plan
from ..sampling.masks import Masks
from ..sampling.samples import Samples, join_passes
from .engine import Engine
from .staged import eager

# Importing OpenVINO reports to its vendor through this package. Where it cannot be imported, OpenVINO sends nothing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino
from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

# In float32, images are batched until a call has about this many passes in all, since fewer leave the kernels idle.
_FULL_BATCH_PASSES = 16

_core = cache(openvino.Core)


def has_bfloat16() -> bool:
    """Whether the processor computes in bfloat16. OpenVINO's answer overlooks a limit set on its kernels, oneDNN."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT"
    is_allowed = re.search("BF16|FP16|AMX|AVX10|ALL|DEFAULT", limit.upper()) is not None
    return is_allowed and "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def on_openvino(plan: Plan, max_elements: int, image: Tensor, threads: int, bfloat16: bool, masks: Masks) -> Engine:
    """Compile the plan for images such as `image`, which is a batch of one.

    Kernels for another batch size add in another order. In a low precision that would change the answer visibly, so
    there every image runs alone.
    """
    compile_graph = partial(_compile, threads=threads, bfloat16=bfloat16)
    staged = eager(plan, masks, max_elements, channels_last=False)
    chunking, first_masks = staged.chunking, staged.masks(staged.chunking.windows[0])
    if len(chunking.windows) > 1:
        return replace(
            staged,
            shared=partial(_infer, compile_graph(plan.shared, [image])),
            per_pass=partial(_infer, compile_graph(plan.per_pass, [*plan.shared(image), *first_masks])),
            chunking=replace(chunking, shared_images=1, pass_images=1),
        )

    def whole(pixels: Tensor) -> Sequence[Tensor]:
        return tuple(join_passes([plan.per_pass(*plan.shared(pixels), *first_masks)], chunking.windows, len(pixels)))

    most = min(_FULL_BATCH_PASSES // masks.passes, chunking.shared_images, chunking.pass_images)
    sizes = {1} if bfloat16 or plan.is_quantized else {1, max(1, most)}
    return _WholeGraphs({size: compile_graph(whole, [image.repeat(size, 1, 1, 1)]) for size in sizes})


class _WholeGraphs:
    """Where all passes fit in memory together, one graph holds both stages, with the masks as constants."""

    def __init__(self, requests: Mapping[int, openvino.InferRequest]) -> None:
        self._requests = requests
        self.batch_sizes = sorted(requests)
        # Reading and writing OpenVINO's own buffers keeps the time in Python to a few microseconds.
        self._buffers = {
            size: [tensor.data for tensor in (*request.input_tensors, *request.output_tensors)]
            for size, request in requests.items()
        }

    def __call__(self, pixels: Tensor) -> Samples:
        images, done = pixels.numpy(), 0
        logits, features = (np.empty((len(images), *each.shape[1:]), np.float32) for each in self._buffers[1][1:])
        for size in reversed(self.batch_sizes):
            given, *outputs = self._buffers[size]
            while done + size <= len(images):
                rows, done = slice(done, done + size), done + size
                given[:] = images[rows]
                self._requests[size].infer(share_outputs=True)
                logits[rows], features[rows] = outputs
        return Samples(torch.from_numpy(logits), torch.from_numpy(features))


def _infer(request: openvino.InferRequest, *inputs: Tensor) -> list[Tensor]:
    outputs = request.infer([each.numpy() for each in inputs], share_inputs=True)
    return [torch.from_numpy(output) for output in outputs.values()]


def _compile(
    graph: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor], threads: int, bfloat16: bool
) -> openvino.InferRequest:
    """The request takes tensors of the examples' shapes, and releases the GIL while it runs."""
    # Tracing the graph again fixes every size, and leaves only the operators that OpenVINO's converter reads.
    traced = make_fx(graph, pre_dispatch=True)(*examples)
    pool_spatial_means(traced)
    model = openvino.convert_model(TorchFXPythonDecoder(traced), input=[list(each.shape) for each in examples])
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",  # Left unstated, it would be OpenVINO's choice.
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # Replicas on one machine would all be pinned to its first cores.
    }
    return _core().compile_model(model, "CPU", settings).create_infer_request()
