from dataclasses import replace

import numpy as np
import pytest
import torch

from calibserve.calibrators import ValidationSet, read_validation, run_trial
from calibserve.service.calibration.gate import judge, judge_file
from calibserve.service.calibration.resemblance import RecentTraffic
from calibserve.service.calibration.versions import NO_VERSION, Version
from support.traffic import in_format_1, simulate

POOL = simulate(6000, 1)


def fitted(data, method="ts", approaches=None):
    return Version(1, run_trial(data, method, approaches).calibration)


@pytest.fixture(scope="module")
def current():
    return fitted(simulate(4000, 0))


@pytest.fixture(params=["format 2", "format 1"])
def active(request, current):
    return current if request.param == "format 2" else in_format_1(current)


def traffic_of(*newest_first):
    return RecentTraffic(np.vstack([data.logits.mean(1).numpy() for data in newest_first]))


def verdict(data, active, traffic=None, method="ts", approaches=None, **options):
    return judge(run_trial(data, method, approaches, rival=active.calibration), data, active, traffic, **options)


def where(mask):
    return POOL.take(mask.nonzero()[:1000, 0])


def repeated(noise):
    data = POOL.take(torch.arange(1000) % 10)
    return replace(data, logits=data.logits + noise * simulate(1000, 9).logits)


def relabelled(data, share, labels):
    return replace(data, labels=torch.where(torch.arange(len(data)) < share * len(data), labels, data.labels))


CONFIDENCE, PREDICTED = POOL.logits.mean(1).softmax(1).max(1)
FIRST = POOL.take(torch.arange(1000))
HARMFUL = {
    "training-like rows": (simulate(1000, 2, clarity=4), "accuracy"),
    "nearly only the correct rows": (where((POOL.labels == PREDICTED) | (torch.arange(6000) < 30)), "accuracy"),
    "labels copied from the model": (relabelled(FIRST, 0.97, PREDICTED[:1000]), "accuracy"),
    "labels of which a third are wrong": (relabelled(FIRST, 0.35, FIRST.labels.roll(1)), "accuracy"),
    "ten rows repeated": (repeated(0), "count as 10"),
    "near-copies of ten rows": (repeated(0.02), "count as 10"),
    "three classes": (where(POOL.labels < 3), "classes"),
    "fifty rows": (POOL.take(torch.arange(50)), "too few"),
    "a review queue": (where(CONFIDENCE < 0.7), "confidence is lower"),
    "a network with larger logits": (replace(FIRST, logits=1.5 * FIRST.logits), "confidence is higher"),
}


@pytest.mark.parametrize("traffic", [None, traffic_of(simulate(1000, 3))], ids=["no traffic", "ordinary traffic"])
@pytest.mark.parametrize("kind", HARMFUL)
def test_harmful_uploads_stay_inactive_and_the_reason_says_why_and_how_to_override(kind, active, traffic):
    data, cause = HARMFUL[kind]
    found = verdict(data, active, traffic)
    assert not found.passed
    assert cause in found.finding
    assert "activate=always" in found.reason


@pytest.mark.parametrize(
    ("data", "cause"),
    [(simulate(1000, 2, network=1), "unfamiliar logits"), (replace(FIRST, logits=FIRST.logits + 3), "largest logit")],
)
def test_another_network_with_the_same_accuracy_and_confidence_stays_inactive(data, cause, current):
    found = verdict(data, current, traffic_of(simulate(1000, 3)))
    assert (found.passed, cause in found.finding) == (False, True)


def test_ordinary_uploads_go_live_95_times_in_100(current):
    versions = [current, in_format_1(current)]
    assert sum(verdict(simulate(1000, 100 + seed), versions[seed % 2]).passed for seed in range(40)) >= 38


def test_samples_of_changed_traffic_go_live_95_times_in_100(current):
    versions = [current, in_format_1(current)]
    changes = [{"clarity": 0.5}, {"clarity": 0.8}, {"clarity": 1.5}, {"classes": 5}, {"network": 1}]
    passed = 0
    for seed in range(40):
        change = changes[seed % 5]
        traffic = traffic_of(simulate(500, 200 + seed, **change), FIRST)  # It changed 500 images ago.
        passed += verdict(simulate(1000, 300 + seed, **change), versions[seed % 2], traffic).passed
    assert passed >= 38


def test_changed_rows_need_enough_traffic_to_vouch_for_them_or_the_audit(active):
    data = simulate(400, 2, clarity=0.5)
    for traffic in (None, traffic_of(simulate(100, 3, clarity=0.5)), traffic_of(repeated(0.01))):
        assert "under 200 recent images" in verdict(data, active, traffic).finding
    assert verdict(data, active, from_audit=True).passed
    assert "too few" in verdict(data.take(torch.arange(150)), active, from_audit=True).finding


def test_changed_traffic_does_not_vouch_for_labels_copied_from_the_model(active):
    data = simulate(1000, 2, clarity=0.5)
    copied = relabelled(data, 0.97, data.logits.mean(1).argmax(1))
    assert "accuracy" in verdict(copied, active, traffic_of(simulate(1000, 3, clarity=0.5))).finding


def test_a_few_points_of_accuracy_count_for_a_network_that_is_nearly_always_right(test_data):
    data = read_validation(test_data / "logits/cifar10-vgg19.npz")
    earlier, later = data.take(torch.arange(5000)), data.take(torch.arange(5000, 6100))
    correct = later.logits[:, 0].argmax(1) == later.labels
    selected, version = later.take((correct | (torch.arange(1100) % 7 == 0)).nonzero()[:, 0]), fitted(earlier)
    for active in (version, in_format_1(version)):
        assert "accuracy is 99" in verdict(selected, active, traffic_of(earlier)).finding


def test_order_balance_size_and_repeating_an_upload_do_no_harm(active):
    balanced = torch.cat([(POOL.labels == label).nonzero()[:20, 0] for label in POOL.labels.unique()])
    assert verdict(POOL.take(balanced), active).passed
    assert verdict(simulate(30_000, 2, clarity=0.95), active).passed
    assert verdict(POOL.take(balanced), fitted(POOL.take(balanced))).passed


def test_a_first_refit_needs_enough_rows_and_says_what_it_gained():
    found = verdict(replace(FIRST, logits=3 * FIRST.logits), NO_VERSION, approaches=[3])
    assert (found.passed, found.reason.startswith("better than uncalibrated: NLL fell from")) == (True, True)
    assert verdict(where(POOL.labels < 3), NO_VERSION).passed
    assert not verdict(repeated(0), NO_VERSION).passed
    assert "unlike recent traffic" in verdict(where(CONFIDENCE < 0.7), NO_VERSION, traffic_of(FIRST)).finding


def test_a_worse_fit_stays_inactive():
    bent = replace(POOL, logits=POOL.logits + 3 * (POOL.logits - 3).clamp_min(0))
    assert verdict(bent, fitted(bent, "spline")).finding.startswith("worse than version 1: NLL rose")


def test_no_approach_is_taken_away_and_the_default_stays(active):
    probabilities = ValidationSet.of(FIRST.logits.softmax(-1), FIRST.labels)
    assert "missing approaches 1 and 2" in verdict(FIRST, active, approaches=[3]).finding
    assert "missing approach 3" in verdict(FIRST, active, approaches=[1, 2], from_audit=True).finding
    assert "raw logits" in verdict(probabilities, active, method="sp-ts").finding
    assert "from 2 to 3" in verdict(FIRST, fitted(FIRST, approaches=[1, 2])).finding
    assert verdict(FIRST, fitted(FIRST, approaches=[3])).passed


def test_a_file_is_refused_only_for_what_it_shows(active):
    def passes(version, traffic=None):
        return judge_file(version.calibration, active, traffic).passed

    blurred = fitted(simulate(1000, 2, clarity=0.5))
    assert passes(fitted(FIRST))
    assert not passes(fitted(FIRST, approaches=[3]))
    assert not passes(fitted(repeated(0)))
    assert not passes(in_format_1(fitted(POOL.take(torch.arange(100)))))
    assert not passes(blurred)
    assert passes(blurred, traffic_of(simulate(500, 3, clarity=0.5)))
    assert passes(in_format_1(blurred))
