import json
from dataclasses import astuple

import numpy as np
import pytest
import torch

from calibserve.calibrators import (
    METHODS,
    Approach,
    DataError,
    ValidationSet,
    fit,
    fit_map,
    measure,
    read_validation,
    recalibrate,
    run_trial,
)
from calibserve.calibrators.fitting.fitter import MAP_METHODS, Fitter
from calibserve.calibrators.quality import losses
from support.data import synthetic

REAL = ["cifar100-resnet20", "cifar100-repvgg-a2", "cifar10-vgg19", "cifar100-dropout"]


def nll(logits, labels, method, approach, **options):
    return nll_of(fit_map(logits, labels, method, approach, **options), logits, labels, approach)


def nll_of(map_, logits, labels, approach):
    probabilities = recalibrate(torch.as_tensor(logits), map_, approach).probabilities
    return losses(probabilities, torch.as_tensor(labels)).mean().item()


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.25, -7), (25, 0)])
def test_the_optimum_is_reached_on_real_logits_at_any_scale(test_data, name, scale, offset):
    expected = json.loads((test_data / "expected.json").read_text())[name]
    data = read_validation(test_data / "logits" / f"{name}.npz")
    for setting in expected.keys() - {"uncalibrated"}:
        if scale != 1 and data.passes > 1 and setting != "approach 1":
            continue  # These average raw passes, so another scale is another problem.
        for method, best in expected[setting].items():
            if method != "sp-1" or scale == 1:  # Its slope of 1 is not free to follow the scale.
                found = nll(data.logits * scale + offset, data.labels, method, int(setting[-1]))
                assert found < best["nll"] + (2e-5 if method == "ts" else 1e-3), (setting, method)


def test_the_spline_halves_the_ece_of_ts_and_beats_the_nll_of_sp_ts(test_data):
    totals = {method: np.zeros(2) for method in ("ts", "sp-ts", "spline")}
    for name in ("resnet20", "repvgg-a2", "wideresnet-probabilities"):
        data = read_validation(test_data / "logits" / f"cifar100-{name}.npz")
        fold = torch.from_numpy(np.random.default_rng(0).permutation(len(data)) % 5)
        for method, total in totals.items():
            pooled = torch.empty(len(data), data.classes, dtype=torch.float64)
            for held in (fold == k for k in range(5)):
                map_ = fit_map(data.logits[~held], data.labels[~held], method)
                pooled[held] = recalibrate(data.logits[held], map_, 3).probabilities
            figures = measure(pooled, data.labels)
            total += figures.ece, figures.nll
    assert totals["spline"][0] <= totals["ts"][0] / 2
    assert totals["spline"][1] < totals["sp-ts"][1]


@pytest.mark.parametrize("t", [0.3, 2.0])
def test_ts_finds_the_true_temperature_and_the_spline_keeps_under_its_cap(t):
    logits, labels = synthetic(8000, 1, t=t)
    found = fit_map(logits, labels, "ts").t
    assert found == pytest.approx(t, rel=0.06)
    assert (
        0
        < min(fit_map(logits, labels, "spline").slopes)
        <= fit_map(logits, labels, "spline").max_slope
        <= max(1, found)
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("approach", Approach)
def test_richer_maps_are_never_worse_than_ts_and_stay_finite_and_smooth(seed, approach):
    logits, labels = synthetic(300, 3, seed=seed)
    baseline, t = nll(logits, labels, "ts", approach), fit_map(logits, labels, "ts", approach).t
    for method in ("sp-ts", "sp-u", "spline"):
        assert nll(logits, labels, method, approach) <= baseline + 1e-6
    for method in ("sp-1", "sp-ts", "sp-u"):
        g = fit_map(logits, labels, method, approach)
        assert np.isfinite(astuple(g)[:3]).all()
        assert g.a <= 2.001 * t
    assert fit_map(logits, labels, "sp-ts", approach).c == t


@pytest.mark.parametrize("approach", Approach)
@pytest.mark.parametrize("method", ["sp-1", "sp-u", "sp-ts"])
def test_the_shift_learns_where_each_rows_knee_is(method, approach):
    random = np.random.default_rng(0)
    z = 3 * random.normal(size=(4000, 1, 6))
    labels = (-np.logaddexp(0, 2 - z[:, 0] - z[:, 0, :1]) + random.gumbel(size=(4000, 6))).argmax(1)
    logits = z + 0.1 * random.normal(size=(4000, 2, 6))
    assert nll(logits, labels, method, approach, shift=True) < nll(logits, labels, method, approach) - 0.002


def test_the_float_type_and_the_container_do_not_matter():
    logits, labels = synthetic(400)
    half = logits.astype(np.float16)
    expected = fit(half.astype(np.float32), labels)
    for given in (half, half.astype(np.float64), half.astype(">f4"), torch.tensor(half), half.tolist()):
        assert fit(given, labels) == expected


@pytest.mark.parametrize("method", METHODS)
def test_two_classes_and_absent_classes_are_fine(method):
    logits, labels = synthetic(classes=2)
    assert nll(logits, labels, method, 3) < 0.5
    logits, labels = synthetic(classes=10)
    assert nll(logits[labels < 7], labels[labels < 7], method, 3) < 1.5


def test_a_rare_class_that_is_never_predicted_is_not_taken_for_chance():
    random = np.random.default_rng(0)
    z = np.stack([np.zeros(20_000), np.minimum(random.normal(-4, 1, 20_000), -0.1)], 1)
    assert fit_map(z, (z + random.gumbel(size=z.shape)).argmax(1), "ts").t == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("approach", [Approach.DIRECT, Approach.LOCATION_SHIFT])
@pytest.mark.parametrize(("scale", "offset", "seed"), [(10, 0, 0), (40, 0, 1), (40, 300, 2), (100, -50, 3)])
def test_a_method_is_never_worse_than_its_special_case_on_large_logits(scale, offset, seed, approach):
    logits, labels = map(torch.tensor, synthetic(400, 4, 10, seed=seed))
    logits = logits * scale + offset
    fitter = Fitter(logits, labels)
    found = {method: nll_of(fitter.fit(method, approach), logits, labels, approach) for method in MAP_METHODS}
    for method, special in [("sp-u", "sp-1"), ("sp-u", "sp-ts"), ("sp-ts", "ts"), ("spline", "ts")]:
        assert found[method] <= found[special] + 1e-4, (method, special)


def test_sp_ts_leaves_its_start_where_the_passes_are_far_apart(test_data):
    """A multi-start Nelder-Mead search reaches 5.5105 here, against 5.5586 for `ts`."""
    data = read_validation(test_data / "logits" / "cifar100-dropout.npz")
    assert nll(25 * data.logits[:600, :4], data.labels[:600], "sp-ts", 2) < 5.5105 + 1e-3


def rare(rows, positives, classes, seed):
    """Class 0 is nearly everything. The logits are twice the true log-odds, so the best T is near 0.5."""
    random = np.random.default_rng(seed)
    labels = np.zeros(rows, int)
    labels[:positives] = 1 + np.arange(positives) % (classes - 1)
    evidence = 2 * (random.normal(size=(rows, classes)) + 2 * np.eye(classes)[labels]) - 2
    evidence[:, 0] = -np.log(positives / (classes - 1) / (rows - positives))
    return 2 * evidence, labels


@pytest.mark.parametrize(("rows", "positives", "classes"), [(1000, 15, 2), (2000, 20, 2), (1000, 15, 6)])
def test_rare_classes_are_fitted_and_shuffled_ones_are_refused(rows, positives, classes):
    for seed in range(10):
        logits, labels = rare(rows, positives, classes, seed)
        assert fit_map(logits, labels, "ts").t == pytest.approx(0.5, abs=0.15)
        with pytest.raises(DataError, match="unrelated"):
            fit_map(logits, np.random.default_rng(seed).permutation(labels), "ts")
    assert run_trial(ValidationSet.of(logits, labels)).calibration.rows == rows


def spoiled(logits, value):
    logits = logits.copy()
    logits[17, 1, 2] = value
    return logits


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda z, y: (z, np.random.default_rng(1).permutation(y)), "unrelated"),
        (lambda z, y: (-z, y), "opposed"),
        (lambda z, y: (z[:, :1], z[:, 0].argmax(1)), "classified correctly"),
        (lambda z, y: (z[:5], y[:5]), "5 rows are too few"),
        (lambda z, y: (0 * z, y), "same logits"),
        (lambda z, y: (z, 0 * y), "every label is 0"),
        (lambda z, y: (z[:, :, :1], 0 * y), "one logit a row"),
        (lambda z, y: (spoiled(z, np.nan), y), "row 17"),
        (lambda z, y: (spoiled(z, -np.inf), y), "row 17"),
        (lambda z, y: (z, y + 1), "1-based"),
        (lambda z, y: (z, y - 1), "outside 0…4"),
        (lambda z, y: (z, y + 0.5), "whole number"),
        (lambda z, y: (z, y[1:]), "1999 labels for 2000 rows"),
        (lambda z, y: (z[:0], y[:0]), "must be"),
    ],
)
def test_data_with_no_useful_optimum_are_refused(spoil, cause):
    with pytest.raises(DataError, match=cause):
        fit(*spoil(*synthetic()))


def test_probabilities_are_fitted_only_where_that_is_the_same_fit():
    logits, labels = synthetic()
    probabilities = torch.tensor(logits).softmax(-1)
    for given in (probabilities, probabilities.log()):
        calibration = fit(given, labels)
        assert list(calibration.maps) == [3]
        assert list(fit(given, labels, "ts").maps) == [1, 2, 3]
        # Fits stop within 1e-6 nats of the optimum, which leaves a probability free by about the root of that.
        assert calibration.predict(logits).probabilities == pytest.approx(
            fit(logits, labels).predict(logits).probabilities, abs=3e-3
        )
        with pytest.raises(DataError, match="fitted on probabilities"):
            calibration.predict(logits, 1)
        with pytest.raises(DataError, match="raw logits"):
            fit(given, labels, approaches=[1])
    with pytest.raises(DataError, match="exact zero"):
        fit(probabilities.half(), labels)


def test_a_shift_with_no_method_named_is_that_of_sp_ts():
    logits, labels = synthetic(300)
    calibration = fit(logits, labels, shift=True)
    assert calibration.method == "sp-ts"
    assert calibration.maps[3] == fit_map(logits, labels, shift=True) == fit_map(logits, labels, "auto", shift=True)


def test_options_are_checked():
    for options, cause in [
        ({"method": "platt"}, "unknown method"),
        ({"approaches": [4]}, "1, 2 and 3"),
        ({"method": "ts", "shift": True}, "shift"),
    ]:
        with pytest.raises(DataError, match=cause):
            fit(*synthetic(), **options)
