"""The plan compiled by OpenVINO, which has fused CPU kernels for float32, bfloat16 and int8."""
# ruff: noqa: E402

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ..sampling.graph_rewrites import pool_spatial_means
from ..sampling.graph_split import Plan
from ..sampling.masks import Masks
from ..sampling.samples import Samples, join_images, join_passes
from .engine import Engine
from .staged import eager

# Importing OpenVINO reports to its vendor through this package. Where it cannot be imported, OpenVINO sends nothing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino
from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

Graph = Callable[..., Sequence[Tensor]]

_core = cache(openvino.Core)


def has_bfloat16() -> bool:
    """Whether the processor computes in bfloat16. OpenVINO's answer overlooks a limit set on its kernels, oneDNN."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "DEFAULT"
    is_allowed = re.search("BF16|FP16|AMX|AVX10|ALL|DEFAULT", limit.upper()) is not None
    return is_allowed and "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def on_openvino(plan: Plan, max_elements: int, image: Tensor, threads: int, bfloat16: bool, masks: Masks) -> Engine:
    """Compile the plan for a batch of one, such as `image`.

    Kernels for other batch sizes would add in another order, and in a low precision that changes the answer visibly.
    """

    def compile_(graph: Graph, *examples: Tensor) -> Graph:
        return _compile(graph, examples, threads, bfloat16)

    staged = eager(plan, masks, max_elements, channels_last=False)
    windows = staged.chunking.windows
    first_masks = staged.masks(windows[0])
    if len(windows) == 1:

        def whole(pixels: Tensor) -> Samples:
            return join_passes([plan.per_pass(*plan.shared(pixels), *first_masks)], windows, images=1)

        return _OneGraph(compile_(lambda pixels: tuple(whole(pixels)), image))
    return replace(
        staged,
        shared=compile_(plan.shared, image),
        per_pass=compile_(plan.per_pass, *plan.shared(image), *first_masks),
        chunking=replace(staged.chunking, shared_images=1, pass_images=1),
    )


@dataclass(frozen=True)
class _OneGraph:
    """Where all passes fit in memory together, an image takes one call, and the masks are constants of the graph."""

    graph: Graph
    batch_sizes: Sequence[int] = (1,)

    def __call__(self, pixels: Tensor) -> Samples:
        return join_images([Samples(*self.graph(image)) for image in pixels.split(1)])


def _compile(graph: Graph, examples: Sequence[Tensor], threads: int, bfloat16: bool) -> Graph:
    """The compiled graph takes tensors of the examples' shapes, and releases the GIL while it runs."""
    # Tracing the graph again fixes every size, and leaves only the operators that OpenVINO's converter reads.
    traced = make_fx(graph, pre_dispatch=True)(*examples)
    pool_spatial_means(traced)
    decoder = TorchFXPythonDecoder(traced)
    model = openvino.convert_model(decoder, input=[list(example.shape) for example in examples])
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",  # Left unstated, it would be OpenVINO's choice.
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # Replicas on one machine would all be pinned to its first cores.
    }
    request = _core().compile_model(model, "CPU", settings).create_infer_request()

    def run(*inputs: Tensor) -> list[Tensor]:
        outputs = request.infer([each.numpy() for each in inputs], share_inputs=True)
        return [torch.from_numpy(output) for output in outputs.values()]

    return run
