"""Both promises, from `fit` to the answer.

Validation rows are drawn with replacement from a fixed population, so each fit's true error and coverage are exact.
"""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from calibserve.calibrators import Approach, Policy, ValidationSet, fit, read_validation
from calibserve.calibrators.fitting.calibrate import calibrate
from support.data import synthetic
from support.miscalibrated import biased


def outcome(answer, labels, max_error):
    """The share accepted, whether the bound is broken, and the coverage."""
    wrong = (answer.probabilities.argmax(1) != labels)[answer.accepted]
    covered = answer.prediction_set[np.arange(len(labels)), labels]
    return answer.accepted.mean(), wrong.sum() > max_error * len(wrong), covered.mean()


def check_promises(outcomes, coverage, least_accepted):
    accepted, broken, covered = np.array(outcomes).T
    assert broken.mean() <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / len(broken))
    assert covered.mean() >= coverage - 2.5 * covered.std() / math.sqrt(len(covered))
    assert accepted.mean() >= least_accepted


@pytest.mark.parametrize(("rows", "ties", "draws"), [(100, False, 100), (100, True, 100), (500, True, 30)])
def test_the_promises_hold_on_small_sets_and_with_ties(rows, ties, draws):
    logits, labels = synthetic(1500, 2, 4, t=1)
    if ties:
        logits = 3 * np.round(logits / 3)
    outcomes = {approach: [] for approach in (Approach.DIRECT, Approach.EQUIVALENT_LOGIT)}
    for seed in range(draws):
        drawn = np.random.default_rng(seed).integers(len(labels), size=rows)
        calibration = fit(logits[drawn], labels[drawn], "ts", outcomes)
        for approach, found in outcomes.items():
            found.append(outcome(calibration.apply(logits, None, Policy(approach, 0.2, 0.95)), labels, 0.2))
    for found in outcomes.values():
        check_promises(found, 0.95, least_accepted=0.1)


@pytest.mark.parametrize("has_features", [True, False])
def test_the_bound_holds_when_the_flags_take_away_right_answers(has_features):
    """Only rows that are right and sure have odd features, so the flags raise the error rate of the rest."""
    logits, labels = synthetic(6000, 1, 4, t=1)
    random = np.random.default_rng(0)
    is_odd = (logits[:, 0].argmax(1) == labels) & (np.diff(np.sort(logits[:, 0]))[:, -1] > 6)
    features = (random.normal(size=(6000, 6)) * np.where(is_odd, 30, 1)[:, None]).astype(np.float32)
    population = ValidationSet.of(logits, labels, features=features, early_features=6)
    detector = calibrate(population.take(torch.arange(1500)), "ts", [3]).novelty
    policy, outcomes = Policy(max_error=0.1, ood_percentile=0.9), []
    for seed in range(12):
        data = population.take(torch.from_numpy(np.random.default_rng(seed).permutation(6000)[:2000]))
        calibration = calibrate(
            data if has_features else replace(data, features=None, early_features=0), "ts", [3], previous=detector
        )
        answer = calibration.apply(logits, features, policy)
        assert not (answer.accepted & answer.flagged).any()
        assert answer.flagged[is_odd].mean() > 0.5
        outcomes.append(outcome(answer, labels, 0.1))
    check_promises(outcomes, 0.9, least_accepted=0.3)


def test_the_scorer_sees_no_label_of_a_certifying_row():
    logits, labels = synthetic(400)
    certifying = np.random.default_rng(1).permutation(400)[100:]
    other = labels.copy()
    other[certifying[::4]] = 0
    first, second = (fit(logits, each, per_class=True).guarantees for each in (labels, other))
    assert len(first.doubts) == len(certifying)
    assert np.array_equal(first.doubts, second.doubts)
    assert np.array_equal(first.thresholds, second.thresholds)
    assert not np.array_equal(first.of_truth, second.of_truth)


@pytest.mark.parametrize("options", [{}, {"method": "sp-ts"}, {"per_class": True}])
def test_sets_are_the_top_classes_and_looser_policies_give_more(options):
    calibration, (logits, labels) = fit(*biased(2000), **options), biased(3000, seed=1)
    for approach in Approach:
        policies = [(1e-9, 1e-9), (0.1, 0.8), (0.2, 0.95), (0.9, 0.9999)]
        answers = [calibration.predict(logits, approach, max_error=e, coverage=c) for e, c in policies]
        for answer, (max_error, coverage) in zip(answers, policies, strict=True):
            inside, probabilities = answer.prediction_set, answer.probabilities
            assert inside.any(1).all()
            assert (np.where(inside, probabilities, 1).min(1) > np.where(inside, -1, probabilities).max(1)).all()
            _, broken, covered = outcome(answer, labels, max_error)
            assert not broken
            assert covered > coverage - 0.03
        for strict, loose in pairwise(answers):
            assert (strict.accepted <= loose.accepted).all()
            assert (strict.prediction_set <= loose.prediction_set).all()
        assert not answers[0].accepted.any()
        assert answers[-1].prediction_set.all()


def test_a_real_network_has_most_of_its_answers_accepted(test_data):
    data = read_validation(test_data / "logits" / "cifar100-repvgg-a2.npz")
    logits, labels = data.logits.numpy(), data.labels.numpy()
    answer = fit(logits[:5000], labels[:5000], approaches=[3]).predict(logits[5000:])
    accepted, broken, covered = outcome(answer, labels[5000:], 0.05)
    assert accepted > 0.55
    assert not broken
    assert covered == pytest.approx(0.9, abs=0.015)
    assert answer.prediction_set.sum(1).mean() < 2


def test_what_is_stored_stops_growing_with_the_rows():
    assert len(fit(*synthetic(60_000, 1, 3), "ts").guarantees.model_dump_json()) < 1_000_000
