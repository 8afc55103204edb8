"""What the novelty detector costs, and how it does on networks besides the bundled one."""

import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from foreign_images import foreign_images
from harness import describe_machine, median_seconds, real_images, show
from networks import untrained

from calibserve.calibrators import ValidationSet, auroc
from calibserve.calibrators.novelty import fit_novelty
from calibserve.models import architectures
from calibserve.models.images.pixels import to_pixels
from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

FITTED, ORDINARY, FOREIGN = 200, 100, 30
TWO_CLASSES = {
    "vehicle": ("bicycle", "bus", "motorcycle", "pickup_truck", "train"),
    "mammal": ("bear", "leopard", "lion", "tiger", "wolf"),
}


def cost():
    """Costs do not depend on the values, so these are random. The widths are those of the networks named."""
    bundled, resnet50, widest = (100, 800, 192), (1000, 896, 2048), (1000, 1024, 2048)
    cases = [("bundled", rows, 32, *bundled) for rows in (2_500, 10_000, 40_000)]
    cases += [("ResNet-50", 10_000, 8, *resnet50), ("the widest layers", 20_000, 1, *widest)]
    for name, rows, passes, classes, early, last in cases:
        generator = torch.Generator().manual_seed(0)
        logits = torch.randn(rows, passes, classes, generator=generator)
        features = torch.rand(rows, early + last, generator=generator)
        start = time.perf_counter()
        novelty = fit_novelty(ValidationSet(logits, torch.zeros(rows), features=features, early_features=early)).novelty
        fitting = time.perf_counter() - start
        images = np.resize(logits[:256].numpy(), (256, 32, classes)), features[:256].numpy()
        seconds = median_seconds(
            {count: partial(novelty.percentile, *(each[:count] for each in images)) for count in (1, 256)}, budget=0.5
        )
        yield {
            "network": name,
            "rows × classes": f"{rows:,} × {classes:,}",
            "fit, s": fitting,
            "MB": len(novelty.model_dump_json()) / 1e6,
            "one image of 32 passes, ms": 1e3 * seconds[1],
            "in a batch of 256, ms": 1e3 * seconds[256] / 256,
        }


def two_classes():
    """The bundled network, with a head whose two rows are the means of its rows for five vehicles and five mammals."""
    model = load_model()
    head = model.network.head[-1]
    groups = torch.tensor([[model.labels.index(name) for name in names] for names in TWO_CLASSES.values()])
    head.weight.data, head.bias.data = head.weight.data[groups].mean(1), head.bias.data[groups].mean(1)
    return replace(model, labels=tuple(TWO_CLASSES))


def paper(name, **arguments):
    return untrained(name, partial(architectures.ARCHITECTURES[name], 100, **arguments))


NETWORKS = {
    "two classes": two_classes,
    "resnet152, untrained": paper("resnet152", layers=(1, 1, 1, 1)),
    "seresnet152, untrained": paper("seresnet152", layers=(1, 1, 1, 1)),
    "densenet161, untrained": paper("densenet161", layers=(2, 2, 2, 2)),
    "xception, untrained": paper("xception"),
    "inception_resnet_v2, untrained": paper("inception_resnet_v2"),
    **{
        name: partial(load_model, name)
        for name in ("timm/resnet18.a1_in1k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    },
}


def networks():
    for name, make in NETWORKS.items():
        model = make()
        sampler = Sampler(model, SamplerOptions(passes=2, add_dropout="head:0.2" if "timm/" in name else None))
        known = [each for names in TWO_CLASSES.values() for each in names] if make is two_classes else ["*"]
        small = read_some("cifar100-test", known, FITTED + ORDINARY)
        sets = {"fitted": small[:FITTED], "ordinary": small[FITTED:], "SVHN": read_some("svhn", ["*"], FOREIGN)}
        samples = {
            kind: sampler(np.stack([to_pixels(image, model.preprocessing) for image in images]))
            for kind, images in (sets | foreign_images(small[-FOREIGN:])).items()
        }
        logits, features = samples.pop("fitted")
        data = ValidationSet(logits, logits.mean(1).argmax(1), features=features, early_features=sampler.early_features)
        novelty = fit_novelty(data).novelty
        found = {kind: novelty.percentile(*(each.numpy() for each in sample)) for kind, sample in samples.items()}
        yield {
            "network": name,
            "engine": f"{sampler.engine_name}, {sampler.precision}",
            "SVHN AUROC": auroc(torch.from_numpy(found["ordinary"]), torch.from_numpy(found["SVHN"])),
            **{kind: round(100 * np.mean(each > 0.95)) for kind, each in found.items()},
        }


def read_some(name, folders, count):
    files = sorted(file for folder in folders for file in (real_images() / name).glob(f"{folder}/*.png"))
    preprocessing = load_model().preprocessing
    return np.stack([to_pixels(file, preprocessing) for file in np.random.default_rng(0).permutation(files)[:count]])


if __name__ == "__main__":
    describe_machine()
    parts = {
        "cost": ("The cost of a detector", cost),
        "networks": (
            f"% flagged of {ORDINARY} ordinary images and {FOREIGN} of each kind; fitted on {FITTED}",
            networks,
        ),
    }
    for name in sys.argv[1:] or parts:
        show(parts[name][0], list(parts[name][1]()))
