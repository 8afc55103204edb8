"""The plan on ONNX Runtime, whose fused CPU kernels are usually faster than PyTorch's."""

import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..sampling.graph_split import Plan
from ..sampling.masks import Masks
from .staged import Staged, eager


def on_onnxruntime(plan: Plan, masks: Masks, work: int, pixels: Tensor, threads: int) -> Staged:
    """Convert both stages, tracing them on `pixels`, and keep the eager engine's chunks."""
    staged = eager(plan, masks, work, channels_last=False)
    starts = [start[: staged.chunking.pass_images] for start in staged.shared(pixels)]
    shared = _session(plan.shared, [pixels[: staged.chunking.shared_images]], [], len(starts), threads)
    per_pass = _session(plan.per_pass, starts, staged.masks(staged.chunking.windows[0]), 1, threads)
    return replace(staged, name="onnxruntime", shared=shared, per_pass=lambda *inputs: per_pass(*inputs)[0])


def _session(
    stage: nn.Module, by_image: Sequence[Tensor], masks: Sequence[Tensor], outputs: int, threads: int
) -> Callable[..., list[Tensor]]:
    """Traced on one image, a session takes only one. Knowing every size, it can fuse residual sums too."""
    # Official builds report to Microsoft from the moment that they load, unless this is set first.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    names = [f"in_{index}" for index in range(len(by_image) + len(masks))]
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The graph is flat already, so the tracing exporter is safe, and it takes a tenth of the newer one's time.
        torch.onnx.export(
            stage,
            (*by_image, *masks),
            file,  # type: ignore[arg-type]
            dynamo=False,
            input_names=names,
            output_names=[f"out_{index}" for index in range(outputs)],
            dynamic_axes={name: {0: "images"} for name in names[: len(by_image)] if len(by_image[0]) > 1},
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors reach us as exceptions.
    # Between runs the cores belong to the other stage, and to the server.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
    used = {each.name: names.index(each.name) for each in session.get_inputs()}

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: inputs[index].contiguous().numpy() for name, index in used.items()}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run
