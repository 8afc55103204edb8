"""How good the answers are: the bundled model, the drift alert, the spline, and the paper's protocol."""

import subprocess
import sys
from functools import cache

import numpy as np
import torch
from harness import collected, data_folder, show
from servers import COMMAND

from calibserve.calibrators import Calibration, auroc, fit, fpr_at_95_tpr, measure, read_validation
from calibserve.models.loading.model import BUNDLED

NETWORKS = ("resnet20", "repvgg-a2", "wideresnet-probabilities")
# The conditions of the two alerts in deploy/prometheus/rules.yml, at the fewest images that they accept.
WINDOW, DRIFT, FLAG_RATE = 200, 0.1, 0.05 + 0.08


@cache
def bundled_logits():
    """The last 20 test images of each class, which the shipped calibration has not seen, and the SVHN crops."""
    data = read_validation(collected("cifar100-test"))
    unseen = torch.arange(len(data)) % 100 >= 80
    return data, unseen, torch.from_numpy(np.load(collected("svhn"))["logits"])


def bundled():
    (data, unseen, svhn), shipped = bundled_logits(), Calibration.load(BUNDLED / "calibration.json")
    raw = data.logits.double().softmax(-1).mean(1)
    print(f"\nAccuracy on all {len(data):,} test images: {measure(raw, data.labels).accuracy:.2%}")

    def figures(probabilities):
        found = measure(probabilities, data.labels[unseen])
        return {"accuracy %": 100 * found.accuracy, "NLL": found.nll, "ECE %": 100 * found.ece}

    yield {"approach": "uncalibrated", **figures(raw[unseen])}
    for approach in shipped.maps:
        inside, outside = shipped.predict(data.logits[unseen], approach), shipped.predict(svhn, approach)
        yield {
            "approach": approach,
            **figures(inside.probabilities),
            "entropy AUROC": auroc(inside.entropy, outside.entropy),
            "FPR at 95% TPR": fpr_at_95_tpr(inside.entropy, outside.entropy),
            "CIFAR flagged %": 100 * (inside.entropy_percentile > 0.95).double().mean().item(),
            "SVHN flagged %": 100 * (outside.entropy_percentile > 0.95).double().mean().item(),
        }


def drift():
    (data, unseen, svhn), shipped = bundled_logits(), Calibration.load(BUNDLED / "calibration.json")
    inside, outside = (shipped.predict(each).entropy_percentile.numpy() for each in (data.logits[unseen], svhn))
    random, shape = np.random.default_rng(0), (10_000, WINDOW)
    for share in (0, 0.1, 0.2, 0.3, 0.4, 0.5, 1):
        windows = np.where(random.random(shape) < share, random.choice(outside, shape), random.choice(inside, shape))
        yield {
            "SVHN in traffic %": 100 * share,
            "drift alert %": 100 * np.mean(abs(windows.mean(1) - 0.5) > DRIFT),
            "flag-rate alert %": 100 * np.mean((windows > 0.95).mean(1) > FLAG_RATE),
        }


def spline():
    sets = [read_validation(data_folder() / "logits" / f"cifar100-{name}.npz") for name in NETWORKS]
    for method in ("ts", "sp-ts", "spline"):
        figures = [cross_validated(data, method) for data in sets]
        yield {
            "method": method,
            **{f"{name} ECE %": 100 * each.ece for name, each in zip(NETWORKS, figures, strict=True)},
            "mean ECE %": 100 * np.mean([each.ece for each in figures]),
            "mean NLL": np.mean([each.nll for each in figures]),
        }


def cross_validated(data, method):
    fold = torch.from_numpy(np.random.default_rng(0).permutation(len(data)) % 5)
    pooled = torch.empty(len(data), data.classes, dtype=torch.float64)
    for held in (fold == each for each in range(5)):
        calibration = fit(data.logits[~held], data.labels[~held], method, [3])
        pooled[held] = calibration.predict(data.logits[held]).probabilities
    return measure(pooled, data.labels)


if __name__ == "__main__":
    parts = {
        "bundled": ("The bundled model and calibration on 2,000 unseen images, against 1,833 SVHN crops", bundled),
        "drift": (f"Share of 10,000 resampled windows of {WINDOW} images that meet each alert's condition", drift),
        "spline": ("Five-fold cross-validation with pooled predictions, approach 3", spline),
    }
    for name in sys.argv[1:] or [*parts, "paper"]:
        if name == "paper":
            validation, svhn = collected("cifar100-test"), collected("svhn")
            report = validation.with_name("report.html")
            subprocess.run([COMMAND, "evaluate", validation, "--ood", f"svhn={svhn}", "--report", report], check=True)
        else:
            show(parts[name][0], list(parts[name][1]()))
