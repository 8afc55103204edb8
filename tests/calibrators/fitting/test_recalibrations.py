import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from calibserve.calibrators import Approach, ValidationSet, auroc, fit, measure, read_validation
from calibserve.calibrators.fitting.class_terms import fit_class_terms
from calibserve.calibrators.fitting.recalibrations import RecalibrationFitter
from calibserve.calibrators.fitting.selection import Recipe
from support.data import synthetic
from support.miscalibrated import biased, wavy

THIRD = Approach.EQUIVALENT_LOGIT


def fitter_of(logits, labels):
    return RecalibrationFitter(torch.as_tensor(logits), torch.as_tensor(labels))


def figures(recalibration, logits, labels):
    return measure(recalibration.score(torch.as_tensor(logits)).probabilities, torch.as_tensor(labels))


def cross_validated(data, **options):
    fold = torch.from_numpy(np.random.default_rng(0).permutation(len(data)) % 3)
    pooled = torch.empty(len(data), data.classes, dtype=torch.float64)
    for held in (fold == each for each in range(3)):
        recalibration = fitter_of(data.logits[~held], data.labels[~held]).fit("auto", THIRD, **options)
        pooled[held] = recalibration.score(data.logits[held]).probabilities
    return measure(pooled, data.labels)


def test_auto_calibrates_real_networks_to_the_noise_floor(test_data):
    names = ("resnet20", "repvgg-a2", "wideresnet-probabilities")
    found = [cross_validated(read_validation(test_data / "logits" / f"cifar100-{name}.npz")) for name in names]
    assert np.mean([each.ece for each in found]) < 0.008
    assert np.mean([each.nll for each in found]) < 0.963


def test_per_class_terms_mend_a_real_networks_class_bias(test_data):
    assert cross_validated(read_validation(test_data / "logits" / "pathmnist-resnet50.npz"), per_class=True).nll < 0.116


def test_the_temperature_leaves_entropy_as_good_at_finding_foreign_images(test_data):
    data = read_validation(test_data / "logits" / "cifar100-dropout.npz")
    foreign = torch.tensor(np.load(test_data / "logits" / "svhn-dropout.npz")["logits"])
    fitter = fitter_of(data.logits, data.labels)
    fits = [fitter.follow(Recipe("ts", image_temperature=wanted), THIRD, is_auto=True) for wanted in (False, True)]
    plain, tempered = (auroc(each.score(data.logits).scores[0], each.score(foreign).scores[0]) for each in fits)
    assert tempered > plain - 0.01


@pytest.mark.parametrize("rows", [200, 1000])
@pytest.mark.parametrize(("classes", "t"), [(10, 0.6), (10, 2.0), (2, 0.6)])
def test_where_one_temperature_is_right_auto_loses_next_to_nothing(rows, classes, t):
    test, excess = synthetic(4000, 1, classes, t, seed=100), []
    for seed in range(5):
        fitter = fitter_of(*synthetic(rows, 1, classes, t, seed))
        excess.append(figures(fitter.fit("auto", THIRD), *test).nll - figures(fitter.fit("ts", THIRD), *test).nll)
    assert np.mean(excess) < 2e-3


@pytest.mark.parametrize("approach", Approach)
def test_auto_takes_a_temperature_for_each_image_where_it_helps_and_keeps_the_class(approach):
    fitter, (logits, labels) = fitter_of(*wavy(4000)), wavy(4000, seed=1)
    auto = fitter.fit("auto", approach)
    assert [each.kind for each in auto.corrections] == ["image_temperature"]
    assert figures(auto, logits, labels).nll < figures(fitter.fit("ts", approach), logits, labels).nll - 0.03

    # With passes this far apart, a map under approach 1 or 2 changes many classes.
    spread = torch.tensor(logits) + 3 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    uncalibrated = spread.double().softmax(-1).mean(1).argmax(1)
    assert torch.equal(auto.score(spread).probabilities.argmax(1), uncalibrated)
    assert torch.equal(fitter.fit("ts", approach).score(spread).probabilities.argmax(1), uncalibrated) == (
        approach == 3
    )


def test_auto_with_too_few_mistakes_to_compare_on_is_ts():
    logits, _ = synthetic(60)
    labels = logits.mean(1).argmax(1)
    labels[0] = logits[0].mean(0).argsort()[-2]
    assert fit(logits, labels).chosen == "ts"


@pytest.mark.parametrize("method", ["auto", "ts"])
def test_per_class_terms_change_the_class_for_the_better(method):
    fitter, test = fitter_of(*biased(2000)), biased(4000, seed=1)
    plain, per_class = (figures(fitter.fit(method, THIRD, per_class=wanted), *test) for wanted in (False, True))
    assert per_class.accuracy > plain.accuracy + 0.03
    assert per_class.nll < plain.nll - 0.1


def test_per_class_terms_reach_the_optimum_that_scipy_finds():
    data = ValidationSet.of(*biased(500))
    logs, off_diagonal = (0.5 * data.logits[:, 0]).double().log_softmax(-1), 1 - torch.eye(5)

    def penalised(terms):
        scale, bias, mixing = terms[0], terms[1], terms[2:] * off_diagonal
        nll = torch.nn.functional.cross_entropy(logs + logs * scale + bias + logs @ mixing, data.labels)
        return nll + (5 * terms[:2].square().sum() + 20 * mixing.square().sum()) / 500

    best = minimize(lambda point: penalised(torch.tensor(point).view(7, 5)).item(), np.zeros(35), method="L-BFGS-B")
    found = fit_class_terms(logs, data.labels)
    terms = torch.tensor(np.vstack([found.scale, found.bias, found.mixing])).double()
    assert penalised(terms).item() == pytest.approx(best.fun, abs=1e-4)


def test_with_many_classes_the_terms_have_no_mixing_matrix():
    (terms,) = fitter_of(*synthetic(300, 1, 200, t=1.5)).fit("ts", THIRD, per_class=True).corrections
    assert (terms.classes, terms.mixing) == (200, None)
