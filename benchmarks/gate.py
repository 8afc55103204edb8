"""How often the gate lets ordinary, changed and harmful uploads go live, and what harm small fits do, on real logits.

Name one network to measure only that one.
"""

import sys
from dataclasses import replace

import numpy as np
import torch
from harness import collected, data_folder, show

from calibserve.calibrators import Calibration, DataError, ValidationSet, measure, read_validation, run_trial
from calibserve.service.calibration.gate import judge
from calibserve.service.calibration.resemblance import RecentTraffic
from calibserve.service.calibration.versions import Version

NETWORKS = ("bundled", "cifar100-resnet20", "cifar10-vgg19", "pathmnist-resnet50")
ROWS = 1000


def load(name):
    """Logits only. The bundled model's passes are cut to four, which keeps hundreds of fits quick."""
    data = read_validation(collected("cifar100-test") if name == "bundled" else data_folder() / f"logits/{name}.npz")
    return ValidationSet.of(data.logits[:, :4], data.labels)


def draw(data, rows=ROWS, where=None):
    allowed = torch.arange(len(data)) if where is None else where.nonzero()[:, 0]
    return data.take(allowed[torch.randperm(len(allowed))[:rows]])


def harmful_uploads(pool, other_network):
    confidence, predicted = pool.logits.softmax(-1).mean(1).max(-1)
    correct = predicted == pool.labels
    easy = (torch.bincount(pool.labels, correct) / torch.bincount(pool.labels)).argsort()[-3:]
    kept = correct | (torch.rand(len(pool)) < 0.01 * correct.sum() / (~correct).sum())

    def repeated(noise):
        data = draw(pool, 10).take(torch.arange(ROWS) % 10)
        return replace(data, logits=data.logits + noise * torch.randn_like(data.logits))

    uploads = {
        "rows that are 99% correct": lambda: draw(pool, where=kept),
        "10 rows repeated": lambda: repeated(0),
        "near-copies of 10 rows": lambda: repeated(0.05),
        "three easy classes": lambda: draw(pool, where=torch.isin(pool.labels, easy)),
        "50 rows": lambda: draw(pool, 50),
        "confidence below 0.7": lambda: draw(pool, where=confidence < 0.7),
    }
    return uploads | ({"another network": lambda: draw(other_network)} if other_network else {})


def balanced(pool):
    shuffled = draw(pool, len(pool))
    rows = [(shuffled.labels == label).nonzero()[: ROWS // pool.classes, 0] for label in range(pool.classes)]
    return shuffled.take(torch.cat(rows))


def degraded(pool):
    """As if the images had become harder: the logits shrink, and some of the evidence is another image's."""
    return replace(pool, logits=0.5 * pool.logits + 0.4 * pool.logits[torch.randperm(len(pool))])


def a_third_of_the_classes(pool):
    return draw(pool, len(pool), torch.isin(pool.labels, torch.randperm(pool.classes)[: pool.classes // 3]))


def goes_live(upload, version, traffic, method):
    try:
        trial = run_trial(upload, method, rival=version.calibration)
    except DataError:
        return False
    return judge(trial, upload, version, traffic and RecentTraffic(traffic.logits.mean(1).numpy())).passed


def rates(name):
    """Half of the rows fit the active version. Uploads and traffic are drawn from the other half, and never overlap."""
    data = load(name)
    fitted, pool = (data.take(rows) for rows in torch.randperm(len(data)).chunk(2))
    format_1 = Calibration.parse(run_trial(fitted, "sp-ts").calibration.as_format_1().encode())
    versions = {"": Version(1, run_trial(fitted).calibration), ", format 1": Version(1, format_1)}

    def sample_and_traffic(changed):
        traffic, upload = (changed.take(rows) for rows in torch.randperm(len(changed)).tensor_split([400]))
        return draw(upload), traffic

    # The method matters only to uploads that get as far as the comparison of fits, so the others take the quickest.
    cases = {
        "ordinary, 1,000 rows": (40, "auto", lambda: (draw(pool), None)),
        "ordinary, 400 rows": (10, "auto", lambda: (draw(pool, 400), None)),
        "ordinary, class-balanced and sorted": (5, "auto", lambda: (balanced(pool), None)),
        "harder traffic": (10, "auto", lambda: sample_and_traffic(degraded(pool))),
        "traffic from a third of the classes": (10, "auto", lambda: sample_and_traffic(a_third_of_the_classes(pool))),
    }
    other_network = load("bundled") if name == "cifar100-resnet20" else None
    other_network = other_network and replace(other_network, logits=other_network.logits.mean(1, keepdim=True))
    for kind, upload in harmful_uploads(pool, other_network).items():
        cases[kind] = 5, "ts", lambda upload=upload: (upload(), draw(fitted))

    def count(version, runs, method, make):
        return sum(goes_live(upload, version, traffic, method) for upload, traffic in (make() for _ in range(runs)))

    return [
        {"upload": kind, **{f"live{key}": f"{count(each, *case)} of {case[0]}" for key, each in versions.items()}}
        for kind, case in cases.items()
    ]


def harm_of_few_rows(name, runs=20):
    """ECE % on 5,000 other images after a fit to so many rows."""
    data = load(name)
    rest, pool = (data.take(rows) for rows in torch.randperm(len(data)).tensor_split([5000]))
    row = {"uncalibrated": f"{100 * measure(rest.logits.softmax(-1).mean(1), rest.labels).ece:.1f}"}
    for rows in (50, 100, 200, 400, 1000):
        errors = []
        while len(errors) < runs:
            try:
                calibration = run_trial(draw(pool, rows), approaches=[3]).calibration
            except DataError:  # So few rows may hold no mistake, which the fitter refuses.
                continue
            calibration = calibration.model_copy(update={"novelty": None})
            errors.append(100 * measure(calibration.predict(rest.logits).probabilities, rest.labels).ece)
        row[f"{rows} rows"] = f"{np.median(errors):.1f} / {max(errors):.1f}"
    return row


if __name__ == "__main__":
    for network in sys.argv[1:] or NETWORKS:
        torch.manual_seed(0)
        show(f"Uploads that go live with activate=auto: {network}", rates(network))
        show("ECE % after a fit to few rows: the median and the worst of 20", [harm_of_few_rows(network)])
