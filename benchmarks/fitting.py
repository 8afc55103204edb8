"""Fitting beside the paper's Adam recipe, scikit-learn and probmetrics: time, NLL, memory and growth."""

import math
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
import torch.nn.functional as F
from harness import collected, describe_machine, median_seconds, noisy_stack, show

from calibserve.calibrators import Approach, fit, fit_map, read_validation, recalibrate

STEPS = {1: (250, 300), 2: (200, 400), 3: (200, 400)}  # ts, then sp-ts: the paper's table 4, for ResNet.


def recipe(logits, labels, approach, steps):
    """Full-batch Adam as in the paper's appendix C.3. Returns the seconds of a whole run, and the last NLL.

    With fewer steps than the paper's, the seconds are the quickest step's times the paper's count.
    """
    start = time.perf_counter()
    x = logits if approach == 1 else logits.mean(1, keepdim=True)
    if approach == 3:
        x = logits.softmax(-1).mean(1, keepdim=True).log()
        x = x - x.mean(-1, keepdim=True)
    offsets = logits - x if approach == 2 else None
    total = time.perf_counter() - start

    t, a, b, u = (torch.tensor(value, requires_grad=True) for value in (1.0, 1.0, 1.0, 0.1))
    stages = [
        ([t], lambda: t * x),
        ([a, b, u], lambda: -t.detach() / a**2 * torch.log(u**2 + torch.exp(-(a**2) * (x - b)))),
    ]
    for (parameters, g), run, whole in zip(stages, steps, STEPS[approach], strict=True):
        adam, times = torch.optim.Adam(parameters, lr=0.1), []
        for _ in range(run):
            start = time.perf_counter()
            adam.zero_grad()
            probabilities = (g() if offsets is None else offsets + g()).softmax(-1).mean(1)
            loss = F.nll_loss(probabilities.log(), labels)
            loss.backward()
            adam.step()
            times.append(time.perf_counter() - start)
        total += sum(times) if run == whole else min(times) * whole
    return total, loss.item()


def nll(probabilities, labels):
    return F.nll_loss(torch.as_tensor(probabilities).double().log(), labels).item()


def our_nll(logits, labels, method, approach):
    return nll(recalibrate(logits, fit_map(logits, labels, method, approach), Approach(approach)).probabilities, labels)


def against_the_recipe():
    big, small = noisy_stack(8000, 200), noisy_stack(2000, 20)
    for approach in STEPS:
        theirs, _ = recipe(*big, approach, STEPS[3] if approach == 3 else (3, 3))
        contenders = {
            "map": lambda a=approach: fit_map(*big, "sp-ts", a),
            "all": lambda a=approach: fit(*big, "sp-ts", [a]),
        }
        ours = median_seconds(contenders, budget=0)
        yield {
            "approach": approach,
            "recipe, s": theirs,
            "fit_map, s": ours["map"],
            "×": theirs / ours["map"],
            "the whole of fit, s": ours["all"],
            "NLL less the recipe's at 2,000 × 20": our_nll(*small, "sp-ts", approach)
            - recipe(*small, approach, STEPS[approach])[1],
        }


def against_libraries():
    """On RepVGG's logits probmetrics' softplus ends in NaN, so one pass of the bundled model gives a second set."""
    bundled = read_validation(collected("cifar100-test"))
    sets = {"RepVGG": noisy_stack(8000, 1), "bundled": (bundled.logits[:8000, :1].clone(), bundled.labels[:8000])}
    for name, (logits, labels) in sets.items():
        for row in race_libraries(logits, labels):
            yield {"logits": name, **row}


def race_libraries(logits, labels):
    from probmetrics.calibrators import SoftPlusCalibrator, TemperatureScalingCalibrator
    from probmetrics.distributions import CategoricalLogits
    from sklearn.calibration import _TemperatureScaling  # What CalibratedClassifierCV(method="temperature") runs.

    z, y, p = logits[:, 0].numpy(), labels.numpy(), logits[:, 0].softmax(-1).numpy()
    root_t = math.sqrt(fit_map(z, y, "ts").t)  # probmetrics squares it.
    peers = {
        ("ts", "scikit-learn"): (lambda: _TemperatureScaling().fit(z, y), lambda fitted: fitted.predict(z)),
        ("ts", "probmetrics"): (
            lambda: TemperatureScalingCalibrator().fit_torch(CategoricalLogits(logits[:, 0]), labels),
            lambda fitted: fitted.predict_proba(p),
        ),
        ("sp-ts", "probmetrics"): (
            lambda: SoftPlusCalibrator("SPTS", root_t).fit(p, y),
            lambda fitted: fitted.predict_proba(p),
        ),
    }
    for (method, peer), (their_fit, their_predict) in peers.items():
        times = median_seconds({"ours": lambda method=method: fit_map(z, y, method), "theirs": their_fit})
        yield {
            "method": method,
            "peer": peer,
            "peer, ms": 1e3 * times["theirs"],
            "fit_map, ms": 1e3 * times["ours"],
            "×": times["theirs"] / times["ours"],
            "NLL less the peer's": our_nll(logits, labels, method, 3) - nll(their_predict(their_fit()), labels),
        }


def cost(shape):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    before, (logits, labels) = peak(), noisy_stack(*shape)
    start = time.perf_counter()
    fit(logits, labels)
    seconds = time.perf_counter() - start
    return {
        "rows × passes × classes": shape,
        "stack, MB": logits.nbytes / 1e6,
        "s": seconds,
        "peak, MB": peak(),
        "of which imports": before,
    }


def growth():
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as fresh:
        yield from fresh.map(cost, [(8000, 200, 100), (8000, 20, 100), (80_000, 20, 100), (8000, 20, 1000)])


if __name__ == "__main__":
    describe_machine()
    parts = {
        "growth": ("`fit` under all three approaches, each in a fresh process", growth),
        "libraries": ("8,000 × 100", against_libraries),
        "recipe": (
            "8,000 × 200 × 100, ts then sp-ts; the recipe is extrapolated under approaches 1 and 2",
            against_the_recipe,
        ),
    }
    for name in sys.argv[1:] or parts:
        show(parts[name][0], list(parts[name][1]()))
