"""The engines that may run a plan, in order of preference."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..sampling.graph_split import Plan
from ..sampling.masks import Masks
from ..sampling.options import SamplerOptions
from .cuda_graphs import on_cuda_graphs
from .engine import Engine
from .openvino_cpu import has_bfloat16, on_openvino
from .selection import Candidate, Precision
from .staged import eager

# The check at load is there to catch a broken engine, whose disagreement is near 1. Each tolerance is far above what
# rounding gives a trained network, so that no network passes on one machine and fails on the next by chance.
TOLERANCES: dict[Precision, float] = {"float32": 5e-4, "float16": 0.1, "bfloat16": 0.25, "int8": 0.6}


def preferred_precision(device: torch.device, options: SamplerOptions) -> Precision:
    """The precision for a model that is not quantized. It depends only on the options and the kind of hardware."""
    if options.precision == "float32" or options.engine in ("eager", "plain"):
        return "float32"
    if device.type == "cuda":
        return "float16"
    return "bfloat16" if has_bfloat16() else "float32"


def list_candidates(
    plan: Plan, device: torch.device, options: SamplerOptions, threads: int, max_elements: int, image: Tensor
) -> list[Candidate]:
    """`max_elements` bounds a tensor's size, and `image` is a batch of one to compile for.

    Only OpenVINO has integer kernels. The eager engine runs an int8 model's rounded values in float32.
    """

    def candidate(name: str, precision: Precision, build: Callable[[Masks], Engine]) -> Candidate:
        return Candidate(name, precision, build, TOLERANCES["int8" if plan.is_quantized else precision])

    def openvino(precision: Precision) -> Candidate:
        # OpenVINO reuses its buffers, so it can afford larger ones, and most networks then fit in one graph.
        build = partial(on_openvino, plan, 4 * max_elements, image, threads, precision == "bfloat16")
        return candidate("openvino", precision, build)

    def cuda_graphs(precision: Precision, fused: bool) -> Candidate:
        build = partial(on_cuda_graphs, plan, max_elements, image, getattr(torch, precision), fused)
        return candidate("cuda-graphs", precision, build)

    preferred = preferred_precision(device, options)
    precisions: list[Precision] = [preferred] if preferred == "float32" else [preferred, "float32"]
    if plan.is_quantized:
        compiled = [openvino("int8")] if device.type == "cpu" else []
    elif device.type == "cpu":
        compiled = [openvino(precision) for precision in precisions]
    else:
        compiled = [cuda_graphs(precision, fused) for precision in precisions for fused in (True, False)]
    uncompiled = candidate("eager", "float32", partial(eager, plan, max_elements=max_elements))
    return [each for each in (*compiled, uncompiled) if options.engine in ("auto", each.name)]
