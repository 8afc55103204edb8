"""`calibserve quantize`: write an int8 model folder with its own calibration, if it is accurate enough."""

import json
import os
import shlex
import sys
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from ...calibrators import ValidationSet, run_trial
from ...calibrators.quality import measure
from ...models.engines.selection import seconds
from ...models.images.pixels import to_pixels
from ...models.loading.model import load_model
from ...models.loading.saving import save_model
from ...models.quantization.statistics import write_quantization
from ...models.quantization.tuning import propose_quantizations
from ...models.sampling.graph_export import export_graph
from ...models.sampling.sampler import Sampler
from ..calibration.reports import calibration_report, calibration_summary
from ..calibration.startup import SHIPPED_CALIBRATION
from ..errors import SetupError
from ..served_model import load_sampler
from ..settings import SamplerSettings
from .collect import sample_set
from .image_sets import ImageSet, find_image_set

_INT8_FILE = "int8.json"
_MAX_ACCURACY_LOSS = 0.01
# A quarter of the images, and at most this many, decide how to round. The result is judged on the others.
_MAX_TUNING_IMAGES = 128
_MIN_IMAGES = 100


class _Result(NamedTuple):
    """A model's performance on the held-out images, before calibration."""

    precision: str
    milliseconds: float
    accuracy: float
    nll: float
    ece: float


@dataclass(frozen=True)
class _Run:
    """A model, with its outputs for all of the images."""

    sampler: Sampler
    data: ValidationSet

    def probabilities(self, rows: Tensor) -> Tensor:
        return torch.cat([self.data.logits[chunk].softmax(-1).mean(1) for chunk in rows.split(256)])

    def result(self, rows: Tensor) -> _Result:
        figures = measure(self.probabilities(rows), self.data.labels[rows])
        taken = seconds(partial(self.sampler, self.sampler.probe))
        return _Result(self.sampler.precision, 1e3 * taken, figures.accuracy, figures.nll, figures.ece)


def run(args: Namespace) -> None:
    output, settings = args.output, args.settings.model_copy(update={"device": "cpu"})
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise SetupError(f"{output} exists already; name a new folder")
    if not os.access(output.resolve().parent, os.W_OK):
        raise SetupError(f"cannot write {output}: name a new folder inside one that exists")
    images = find_image_set(args.folder)
    original = _run_original(images, settings)
    order = torch.randperm(len(original.data), generator=torch.Generator().manual_seed(0))
    tuning, held_out = order.tensor_split([min(_MAX_TUNING_IMAGES, len(order) // 4)])

    # The folder is built beside its place and then renamed, so that a refusal or an interruption leaves nothing.
    with TemporaryDirectory(dir=output.resolve().parent, prefix=".quantize-") as temporary:
        folder = Path(temporary) / output.resolve().name
        save_model(load_model(settings.model), folder, quantization=_INT8_FILE)
        int8, in_float = _quantize(original, tuning, held_out, images, folder)
        calibration = run_trial(int8.data).calibration
        calibration.save(folder / SHIPPED_CALIBRATION)
        folder.replace(output.resolve())

    results = {"original": original.result(held_out)._asdict(), "int8": int8.result(held_out)._asdict()}
    if args.json:
        facts = {"held_out_images": len(held_out), "float_layers": in_float, "fingerprint": int8.sampler.fingerprint}
        print(json.dumps(results | facts | {"calibration": calibration_report(calibration)}))
    else:
        print(
            f"On {len(held_out):,} held-out images, before calibration:",
            _table(results),
            f"Layers kept in floating point: {', '.join(in_float) or 'none'}.",
            calibration_summary(calibration),
            f"Wrote {output}. Serve it with: {_serve_command(output, settings)}",
            sep="\n\n",
        )


def _run_original(images: ImageSet, settings: SamplerSettings) -> _Run:
    sampler = load_sampler(settings)
    if sampler.model.quantization:
        raise SetupError(f"{settings.model} is an int8 model already; quantize the original instead")
    if sampler.plain_because:
        raise SetupError(
            f"a model on the plain path cannot be quantized, and this one is on it: {sampler.plain_because}"
        )
    data = sample_set(images, sampler)
    if len(data) < _MIN_IMAGES:
        raise SetupError(
            f"{len(data)} images are too few: quantizing takes {_MIN_IMAGES}, and 1,000 or more are better"
        )
    return _Run(sampler, data)


def _quantize(
    original: _Run, tuning: Tensor, held_out: Tensor, images: ImageSet, folder: Path
) -> tuple[_Run, list[str]]:
    """Try each proposal as the model in `folder`. Return the first that passes, and the layers that it leaves alone."""
    sampler, files = original.sampler, original.data.files
    assert files
    pixels = np.stack([to_pixels(Path(files[row]), sampler.model.preprocessing) for row in tuning.tolist()])
    losses = []
    for layers, in_float in propose_quantizations(export_graph(sampler.network), torch.from_numpy(pixels)):
        write_quantization(layers, folder / _INT8_FILE)
        candidate = Sampler(load_model(str(folder)), sampler.options)
        int8 = _Run(candidate, sample_set(images, candidate))
        losses.append(_accuracy_loss(original, int8, held_out))
        if losses[-1] <= _MAX_ACCURACY_LOSS:
            return int8, in_float
        print(f"With {len(layers)} layer(s) in int8, accuracy falls by {100 * losses[-1]:.1f} points.", file=sys.stderr)
    raise SetupError(
        f"int8 costs this model {100 * min(losses):.1f} points of accuracy on {len(held_out):,} held-out images, even "
        f"with its most sensitive layers in floating point; the limit is 1 point, so nothing was written"
    )


def _accuracy_loss(original: _Run, int8: _Run, rows: Tensor) -> float:
    """The larger of the loss on the labels and the loss that the original's own probabilities predict.

    On a few hundred images the first is noisy enough to let a poor model through by luck. The second is much steadier.
    """
    probabilities, labels = original.probabilities(rows), original.data.labels[rows]
    before, after = probabilities.argmax(1), int8.probabilities(rows).argmax(1)
    measured = ((before == labels).sum() - (after == labels).sum()).item() / len(rows)
    predicted = (probabilities.amax(1) - probabilities.take_along_dim(after[:, None], 1)[:, 0]).mean().item()
    return max(measured, predicted)


def _table(results: dict[str, dict[str, Any]]) -> str:
    rows = [[name, *result.values()] for name, result in results.items()]
    headers = ["", "precision", "ms an image", "accuracy", "NLL", "ECE"]
    return tabulate(rows, headers, floatfmt=("", "", ".2f", ".2%", ".4f", ".2%"))


def _serve_command(folder: Path, settings: SamplerSettings) -> str:
    """The calibration holds only for the dropout that it was fitted with."""
    words = ["calibserve", "serve", "--model", str(folder)]
    if settings.add_dropout:
        words += ["--add-dropout", settings.add_dropout]
    if settings.no_dropout:
        words.append("--no-dropout")
    return shlex.join(words)
