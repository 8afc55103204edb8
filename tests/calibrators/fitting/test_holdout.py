from dataclasses import replace

import pytest

from calibserve.calibrators import ValidationSet, fit, fit_map, measure, run_trial
from support.data import synthetic
from support.miscalibrated import biased


@pytest.fixture(scope="module")
def data():
    return ValidationSet.of(*biased(1000))


def test_a_named_method_has_the_parameters_of_all_rows(data):
    calibration = run_trial(data, "sp-ts").calibration
    assert calibration.maps == {each: fit_map(data.logits, data.labels, "sp-ts", each) for each in (1, 2, 3)}
    assert not calibration.corrections


def test_the_rival_competes_with_its_corrections(data):
    rival = fit(*biased(2000, seed=1), "ts", per_class=True)
    _, held = data.split(seed=0)
    for approach, comparison in run_trial(data, "ts", rival=rival).comparisons.items():
        served = measure(rival.predict(held.logits, approach).probabilities, held.labels)
        assert comparison.rival.nll == pytest.approx(served.nll)
        assert comparison.is_worse


@pytest.mark.parametrize("options", [{"shift": True}, {"per_class": True}])
def test_a_rival_with_many_parameters_earns_a_bounded_allowance(options):
    rival = fit(*synthetic(1000, 1, 100, t=1, seed=1), approaches=[3], **options)
    trial = run_trial(ValidationSet.of(*synthetic(1000, 1, 100, t=1)), "ts", [3], rival=rival)
    assert trial.comparisons[3].noise < 0.06


def test_repeating_a_refit_on_the_same_rows_is_never_worse(data):
    rival = run_trial(data, approaches=[3], per_class=True).calibration
    assert run_trial(data, approaches=[3], per_class=True, rival=rival).comparisons[3].nll_change == 0


def test_per_class_terms_are_suggested_only_where_they_help_a_lot(data):
    assert run_trial(data, "ts", [3]).calibration.per_class_gain > 0.1
    assert run_trial(data, "ts", [3], per_class=True).calibration.per_class_gain is None
    assert run_trial(ValidationSet.of(*synthetic(1000)), "ts", [3]).calibration.per_class_gain is None


def test_rows_without_features_keep_the_rivals_feature_detector(data):
    rival = run_trial(replace(data, features=data.logits[:, 0]), "ts", [3]).calibration
    assert run_trial(data, "ts", [3], rival=rival).calibration.novelty.kind == "features"
