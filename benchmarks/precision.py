"""What the default precision changes, against float32, on real images."""

import numpy as np
import torch
from harness import data_folder, describe_machine, real_images, show
from timm.data import ImageNetInfo

from calibserve.calibrators.quality import losses
from calibserve.models.images.pixels import to_pixels
from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler


def compare(name, files, folders, **options):
    """`folders` names each class's folder, in class order."""
    exact, default = (
        Sampler(load_model(name), SamplerOptions(precision=each, **options)) for each in ("float32", "auto")
    )
    model = exact.model
    pixels = np.stack([to_pixels(file, model.preprocessing) for file in files])
    labels = torch.tensor([folders.index(file.parent.name) for file in files])
    before, after = (sampler(pixels).logits.softmax(-1).mean(1).cpu() for sampler in (exact, default))
    gaps = (after - before).abs().amax(1)
    return {
        "model": model.name,
        "images": len(files),
        "precision": default.precision,
        "NLL in float32": losses(before, labels).mean().item(),
        "change": (losses(after, labels) - losses(before, labels)).mean().item(),
        "labels agree, %": 100 * (after.argmax(1) == before.argmax(1)).double().mean().item(),
        "median gap": gaps.median().item(),
        "largest gap": gaps.max().item(),
    }


if __name__ == "__main__":
    describe_machine()
    cifar = sorted((real_images() / "cifar100-test").glob("*/0[89]?.png"))
    photos = sorted((data_folder() / "photos").glob("*/*"))
    rows = [compare(None, cifar, load_model().labels)]
    for name in ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"):
        rows.append(compare(name, photos, ImageNetInfo().label_names(), add_dropout="head:0.2"))
    show("Uncalibrated means of 32 passes; an image's gap is the most that any of its probabilities moved", rows)
