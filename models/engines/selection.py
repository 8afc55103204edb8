"""Choose the fastest engine that is shown, at load, to give the plain network's answers."""

import copy
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from ..errors import ModelError
from ..sampling.graph_rewrites import fuse_for_cudnn
from ..sampling.graph_split import Plan, UnplannableError
from .cuda_graphs import CudaGraphs
from .onnx_runtime import on_onnxruntime
from .plain import Plain
from .staged import Engine, eager

EngineChoice: TypeAlias = Literal["auto", "eager", "onnxruntime", "plain"]

# The most elements in a tensor: on a CPU what stays in cache, on a GPU what fills it.
CPU_WORK = 2**21
GPU_WORK = 2**27

# How far a probability may be from the reference's.
_FLOAT32_TOLERANCE = 1e-4
_FLOAT16_TOLERANCE = 5e-3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    engine: Engine
    precision: Literal["float32", "float16"] = "float32"


def verify_plan(plan: Plan, plain: Plain, work: int) -> None:
    """Two images in one batch through the plan, against each alone through the network's own code."""
    pixels = plain.classifier.probe(2)
    window = plain.masks.windows(4)[-1]
    staged = eager(plan, plain.masks, work)
    staged = replace(staged, chunking=replace(staged.chunking, shared_images=2, pass_images=2, windows=[window]))
    try:
        planned = staged(pixels)
    except Exception as error:
        raise UnplannableError(f"its split graph fails: {str(error)[:200]}") from error
    if not _agree(planned, torch.stack([plain.window(image, window) for image in pixels])):
        raise UnplannableError("its split graph does not give the same logits")


def choose_for_cpu(plan: Plan, plain: Plain, work: int, wanted: EngineChoice, threads: int) -> Choice:
    reference = eager(plan, plain.masks, work)
    if wanted == "eager":
        return Choice(reference)
    pixels = plain.classifier.probe(2)
    candidate = _attempt(
        "ONNX Runtime",
        lambda: on_onnxruntime(plan, plain.masks, work, pixels, threads),
        lambda engine: _agree(engine(pixels[:1]), reference(pixels[:1])),
    )
    if wanted == "onnxruntime" and candidate is None:
        raise ModelError("ONNX Runtime cannot run this model correctly; use --engine eager")
    if candidate is None:
        return Choice(reference)
    # So few timings are noisy, and ONNX Runtime is the steadier in service, so eager must win clearly.
    if wanted == "auto" and seconds(reference, pixels[:1]) < 0.85 * seconds(candidate, pixels[:1]):
        return Choice(reference)
    return Choice(candidate)


def choose_for_gpu(plan: Plan, plain: Plain, work: int, allow_float16: bool) -> Choice:
    reference = eager(plan, plain.masks, work)
    pixels = plain.classifier.probe(16).cpu()
    expected = reference(pixels)

    def graphs(dtype: torch.dtype, fused: bool) -> Engine | None:
        def build() -> Engine:
            shared, per_pass = (copy.deepcopy(stage).to(dtype) for stage in (plan.shared, plan.per_pass))
            if fused:
                fuse_for_cudnn(shared)
                fuse_for_cudnn(per_pass)
            staged = eager(replace(plan, shared=shared, per_pass=per_pass), plain.masks, work, dtype)
            return CudaGraphs(staged, pixels.shape[1:])

        def is_right(engine: Engine) -> bool:
            if dtype is torch.float32:
                return _agree(engine(pixels), expected)
            return _probability_gap(engine(pixels), expected) < _FLOAT16_TOLERANCE

        return _attempt(f"{'fused ' if fused else ''}CUDA graphs in {dtype}", build, is_right)

    if allow_float16 and (engine := graphs(torch.float16, fused=True) or graphs(torch.float16, fused=False)):
        return Choice(engine, "float16")
    return Choice(graphs(torch.float32, fused=True) or graphs(torch.float32, fused=False) or reference)


def seconds(engine: Callable[[Tensor], Tensor], pixels: Tensor) -> float:
    """The best of up to five runs, or of as many as start within a fifth of a second."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.2:
        start = time.perf_counter()
        engine(pixels).cpu()
        times.append(time.perf_counter() - start)
    return min(times)


def _attempt(name: str, build: Callable[[], Engine], is_right: Callable[[Engine], bool]) -> Engine | None:
    try:
        if is_right(engine := build()):
            return engine
        log.warning("not using %s: its answers differ from the reference's", name)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # An operator that a backend lacks shows as any kind of exception.
        log.warning("not using %s: %s", name, str(error)[:200])
    return None


def _agree(logits: Tensor, expected: Tensor) -> bool:
    """Logits too, since a map sees the offsets that a softmax hides."""
    scale = expected.abs().max().item()
    close = logits.shape == expected.shape and torch.allclose(logits, expected, atol=1e-4 * scale, rtol=0)
    return close and _probability_gap(logits, expected) < _FLOAT32_TOLERANCE * max(1, scale / 30)


def _probability_gap(logits: Tensor, expected: Tensor) -> float:
    """The most that any pass's probability differs: a bound for their mean."""
    return (logits.softmax(-1) - expected.softmax(-1)).abs().max().item()
