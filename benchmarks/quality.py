"""How good the bundled model's answers are, and how well it flags foreign images beside pytorch-ood's detectors.

The shipped calibration was fitted on the first 80 test images of each class. Every figure comes from the other 20.
"""

import subprocess
import sys
from functools import cache

import numpy as np
import torch
from foreign_images import foreign_images
from harness import collected, data_folder, real_images, show
from servers import COMMAND

from calibserve.calibrators import Calibration, auroc, measure, read_validation
from calibserve.calibrators.files.validation import read_unlabelled_set
from calibserve.models.images.pixels import to_pixels
from calibserve.models.loading.model import BUNDLED, load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

SHIPPED = Calibration.load(BUNDLED / "calibration.json")
PLACE_IN_CLASS = torch.arange(10_000) % 100
UNSEEN = PLACE_IN_CLASS >= 80
ORDINARY = "CIFAR-100"
GROUPS = {"SVHN": ["SVHN"], "drawn": ["noise", "flat colour", "text"], "spoilt": ["blurred", "dark", "noisy"]}


@cache
def cifar():
    return read_validation(collected("cifar100-test"))


@cache
def read_pixels(folder):
    preprocessing = load_model().preprocessing
    return np.stack([to_pixels(file, preprocessing) for file in sorted(folder.glob("*/*"))])


@cache
def pixels():
    """Each kind of traffic. The 300 images of each spoilt kind are made from unseen ones."""
    ordinary = read_pixels(real_images() / "cifar100-test")
    return {
        ORDINARY: ordinary[UNSEEN],
        "SVHN": read_pixels(real_images() / "svhn"),
        **foreign_images(ordinary[PLACE_IN_CLASS >= 97]),
        "photos": read_pixels(data_folder() / "photos"),
    }


@cache
def samples():
    sampler = Sampler(load_model(), SamplerOptions())
    ready = {ORDINARY: cifar().take(UNSEEN.nonzero()[:, 0]), "SVHN": read_unlabelled_set(collected("svhn"), cifar())}
    return {kind: ready[kind] if kind in ready else sampler(each) for kind, each in pixels().items()}


def percent(values):
    return 100 * values.double().mean().item()


def bundled():
    unseen = samples()[ORDINARY]
    overall = measure(cifar().logits.softmax(-1).mean(1), cifar().labels).accuracy
    print(f"\nAccuracy on all {len(cifar()):,} test images: {overall:.2%}")

    def figures(probabilities):
        found = measure(probabilities, unseen.labels)
        return {"accuracy %": 100 * found.accuracy, "NLL": found.nll, "ECE %": 100 * found.ece}

    yield {"answers": "dropout off, uncalibrated", **figures(unseen.dropout_off.softmax(-1))}
    yield {"answers": "averaged, uncalibrated", **figures(unseen.logits.softmax(-1).mean(1))}
    for approach in SHIPPED.maps:
        answers = SHIPPED.predict(unseen.logits, approach, features=unseen.features)
        yield {
            "answers": f"approach {approach}",
            **figures(answers.probabilities),
            "accepted %": percent(answers.accepted),
            "wrong among them %": percent((answers.probabilities.argmax(1) != unseen.labels)[answers.accepted]),
            "mean set size": answers.prediction_set.sum(1).double().mean().item(),
            "covered %": percent(answers.prediction_set.gather(1, unseen.labels[:, None])),
        }


@cache
def percentiles():
    """By score, and then by kind of traffic."""
    whole = {kind: SHIPPED.predict(each.logits, features=each.features) for kind, each in samples().items()}
    return {
        "novelty": {kind: each.novelty_percentile for kind, each in whole.items()},
        "logits alone": {kind: SHIPPED.predict(each.logits).novelty_percentile for kind, each in samples().items()},
        "entropy": {kind: each.entropy_percentile for kind, each in whole.items()},
    }


def foreign():
    for kind, images in pixels().items():
        row = {"traffic": kind, "images": len(images)}
        for score, by_kind in percentiles().items():
            row[f"{score} AUROC"] = auroc(by_kind[ORDINARY], by_kind[kind])
            row[f"{score} flagged %"] = percent(by_kind[kind] > 0.95)
        yield row


def peers():
    from ood_peers import peer_scores  # The other parts run without the peers installed.

    fitted = read_pixels(real_images() / "cifar100-test")[~UNSEEN]
    scores = {"calibserve": percentiles()["novelty"]} | peer_scores(fitted, cifar().labels[~UNSEEN], pixels())

    def row(name):
        threshold = scores[name][ORDINARY].quantile(0.95)
        missed = {
            f"{group} missed %": np.mean([percent(scores[name][kind] <= threshold) for kind in kinds])
            for group, kinds in GROUPS.items()
        }
        photos = auroc(scores[name][ORDINARY], scores[name]["photos"])
        return {"detector": name, **missed, "mean missed %": np.mean(list(missed.values())), "photos AUROC": photos}

    return sorted(map(row, scores), key=lambda each: each["mean missed %"])


def paper():
    """The paper's protocol, through `calibserve evaluate`. It takes as long as the rest, so it runs only when named."""
    validation, svhn = collected("cifar100-test"), collected("svhn")
    report = validation.with_name("report.html")
    subprocess.run([COMMAND, "evaluate", validation, "--ood", f"svhn={svhn}", "--report", report], check=True)


if __name__ == "__main__":
    parts = {
        "bundled": ("The bundled model and calibration on 2,000 unseen images, with the default settings", bundled),
        "foreign": ("Foreign images against those 2,000, flagged above the 95th percentile", foreign),
        "peers": ("Detectors fitted on the same 8,000 images, each set to flag 5% of the unseen ones", peers),
    }
    for name in sys.argv[1:] or parts:
        if name == "paper":
            paper()
        else:
            show(parts[name][0], list(parts[name][1]()))
