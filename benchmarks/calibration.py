"""Method auto and the guarantees on real logits, beside probmetrics and MAPIE. Name parts to run only those."""

import sys
from functools import partial

import numpy as np
import torch
from harness import collected, data_folder, describe_machine, median_seconds, noisy_stack, show

from calibserve.calibrators import Approach, ValidationSet, auroc, fit, measure, read_validation, run_trial
from calibserve.calibrators.files.validation import read_unlabelled_set
from calibserve.calibrators.fitting.recalibrations import RecalibrationFitter

CIFAR = {
    "ResNet-20": "cifar100-resnet20",
    "RepVGG": "cifar100-repvgg-a2",
    "WideResNet": "cifar100-wideresnet-probabilities",
}
OTHERS = {"VGG-19, 10 classes": "cifar10-vgg19", "PathMNIST": "pathmnist-resnet50"}


def load(name):
    return read_validation(data_folder() / "logits" / f"{(CIFAR | OTHERS).get(name, name)}.npz")


def split(data, rows, seed):
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(data)))
    return data.take(order[:rows]), data.take(order[rows:])


def ours(method, train, logits, per_class=False):
    """The same recalibration that `fit` serves, without the time that its percentiles and guarantees take."""
    fitter = RecalibrationFitter(train.logits, train.labels)
    return fitter.fit(method, Approach.EQUIVALENT_LOGIT, per_class=per_class).score(logits).probabilities


def probmetrics(name, train, logits):
    from probmetrics.calibrators import get_calibrator

    fitted = get_calibrator(name).fit(train.logits[:, 0].softmax(-1).numpy(), train.labels.numpy())
    return torch.as_tensor(fitted.predict_proba(logits[:, 0].softmax(-1).numpy())).double()


def cross_validate(calibrator, data, seed):
    """Three folds, with the predictions pooled before they are measured."""
    fold = torch.from_numpy(np.random.default_rng(seed).permutation(len(data)) % 3)
    pooled = torch.empty(len(data), data.classes, dtype=torch.float64)
    for held in (fold == each for each in range(3)):
        pooled[held] = calibrator(data.take((~held).nonzero()[:, 0]), data.logits[held])
    figures = measure(pooled, data.labels)
    return 100 * figures.ece, figures.nll, 100 * figures.accuracy


def quality():
    calibrators = {
        **{method: partial(ours, method) for method in ("ts", "sp-ts", "sp-u", "spline", "auto")},
        "auto, per_class": partial(ours, "auto", per_class=True),
        **{f"probmetrics {name}": partial(probmetrics, name) for name in ("ts-mix", "svs", "sms")},
    }
    sets = {name: load(name) for name in (*CIFAR, "PathMNIST")}
    for title, calibrator in calibrators.items():
        means = {
            name: np.mean([cross_validate(calibrator, data, seed) for seed in range(2)], 0)
            for name, data in sets.items()
        }
        ece, nll, _ = np.mean([means[name] for name in CIFAR], 0)
        yield {
            "method": title,
            **{f"{name} ECE %": means[name][0] for name in CIFAR},
            "mean ECE %": ece,
            "mean NLL": nll,
            "PathMNIST NLL": means["PathMNIST"][1],
            "PathMNIST accuracy %": means["PathMNIST"][2],
        }


def few_rows():
    for name in CIFAR | OTHERS:
        data, row = load(name), {"network": name}
        for rows in (200, 1000):
            changes = []
            for seed in range(20):
                train, test = split(data, rows, seed)
                auto, ts = (measure(ours(each, train, test.logits), test.labels) for each in ("auto", "ts"))
                changes.append((auto.nll - ts.nll, 100 * (auto.ece - ts.ece)))
            row[f"NLL, {rows} rows"], row[f"ECE %, {rows} rows"] = np.mean(changes, 0)
        yield row


def detection_sets():
    """Labelled logits, each with foreign ones. A network with no such logits has 20 of its classes taken away."""
    bundled, small = read_validation(collected("cifar100-test")), load("cifar100-dropout")
    svhn = read_unlabelled_set(collected("svhn"), bundled).logits
    yield "bundled, SVHN", bundled, svhn
    yield "bundled, one pass, SVHN", ValidationSet.of(bundled.logits[:, :1], bundled.labels), svhn[:, :1]
    yield "small ResNet, SVHN", small, read_unlabelled_set(data_folder() / "logits" / "svhn-dropout.npz", small).logits
    for name in CIFAR:
        data = load(name)
        known, logits = data.labels < 80, data.logits[..., :80]
        yield f"{name}, 20 unseen classes", ValidationSet.of(logits[known], data.labels[known]), logits[~known]


def detection():
    for name, data, foreign in detection_sets():
        train, test = data.split(seed=0)
        fitter, row = RecalibrationFitter(train.logits, train.labels), {"logits": name}
        for method in ("ts", "auto"):
            recalibration = fitter.fit(method, Approach.EQUIVALENT_LOGIT)
            row[method] = auroc(*(recalibration.score(each).scores[0] for each in (test.logits, foreign)))
        yield row


def mapie_sets(train, test, score, coverages):
    """MAPIE gets the better of both: the temperature and its own thresholds each come from all of the rows."""
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Given(ClassifierMixin, BaseEstimator):
        """A classifier whose inputs are its probabilities."""

        def fit(self, probabilities, labels):
            self.classes_ = np.arange(probabilities.shape[1])
            return self

        def predict_proba(self, probabilities):
            return probabilities

        def predict(self, probabilities):
            return probabilities.argmax(1)

    seen, unseen = (ours("ts", train, each.logits).numpy() for each in (train, test))
    conformal = SplitConformalClassifier(Given().fit(seen, None), list(coverages), score, random_state=0)
    conformal.conformalize(seen, train.labels.numpy())
    options = {"include_last_label": "randomized"} if score in ("aps", "raps") else None
    return np.moveaxis(conformal.predict_set(unseen, options)[1], 2, 0)


def sets():
    data, coverages, found = load("RepVGG"), (0.9, 0.95), {}
    for seed in range(10):
        train, test = split(data, 5000, seed)
        calibration = fit(train.logits, train.labels, approaches=[3])
        made = {
            "calibserve": [
                calibration.predict(test.logits.numpy(), coverage=each).prediction_set for each in coverages
            ],
            **{f"MAPIE {each}": mapie_sets(train, test, each, coverages) for each in ("lac", "aps", "raps", "top_k")},
        }
        for name, each in made.items():
            figures = [(one[np.arange(len(test)), test.labels].mean(), one.sum(1).mean()) for one in each]
            found.setdefault(name, []).append(np.ravel(figures))
    columns = [f"{what} at {coverage:.0%}" for coverage in coverages for what in ("covered", "size")]
    return [{"sets": name, **dict(zip(columns, np.mean(each, 0), strict=True))} for name, each in found.items()]


def promises():
    """Rows are drawn with replacement, so that all 10,000 are the population and each fit's true figures are exact."""
    data = load("RepVGG")
    logits, labels = data.logits.numpy(), data.labels.numpy()
    for rows, draws in ((300, 100), (1000, 100), (5000, 50)):
        found = []
        for seed in range(draws):
            drawn = np.random.default_rng(seed).integers(len(data), size=rows)
            answer = fit(logits[drawn], labels[drawn], approaches=[3]).apply(logits)
            wrong = (answer.probabilities.argmax(1) != labels)[answer.accepted]
            covered = answer.prediction_set[np.arange(len(labels)), labels].mean()
            found.append((answer.accepted.mean(), wrong.sum() > 0.05 * len(wrong), covered))
        accepted, broken, covered = 100 * np.array(found).T
        yield {
            "rows": rows,
            "draws": draws,
            "accepted %": accepted.mean(),
            "its lowest tenth": np.quantile(accepted, 0.1),
            "draws over 5% error, %": broken.mean(),
            "covered %": covered.mean(),
            "its lowest": covered.min(),
        }


def speed():
    from probmetrics.calibrators import SMSCalibrator

    logits, labels = noisy_stack(8000, 1)
    probabilities = logits[:, 0].softmax(-1).numpy()
    contenders = {
        "probmetrics' structured scaling: ts, then per-class terms": lambda: SMSCalibrator().fit(
            probabilities, labels.numpy()
        ),
        "the same two steps here": lambda: RecalibrationFitter(logits, labels).fit(
            "ts", Approach.EQUIVALENT_LOGIT, per_class=True
        ),
        "all of fit(per_class=True), with auto, novelty and guarantees": lambda: fit(logits, labels, per_class=True),
    }
    for name, seconds in median_seconds(contenders).items():
        yield {"logits": "8,000 × 100", "fit": name, "s": seconds}
    stack = ValidationSet.of(*noisy_stack(8000, 200))
    refits = {f"run_trial with {method}": partial(run_trial, stack, method) for method in ("sp-ts", "auto")}
    for name, seconds in median_seconds(refits, budget=0, least=1).items():
        yield {"logits": "8,000 × 200 × 100", "fit": name, "s": seconds}


if __name__ == "__main__":
    describe_machine()
    parts = {
        "quality": ("Three-fold cross-validation under approach 3, the mean of two seeds", quality),
        "few-rows": ("auto less ts, the mean of 20 draws", few_rows),
        "detection": ("The AUROC of entropy", detection),
        "sets": ("Prediction sets on RepVGG from 5,000 rows, the mean of 10 splits", sets),
        "promises": ("The guarantees on RepVGG, at 5% error and 90% coverage", promises),
        "speed": ("Fitting", speed),
    }
    for name in sys.argv[1:] or parts:
        show(parts[name][0], list(parts[name][1]()))
