import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from calibserve.calibrators import (
    METHODS,
    Approach,
    Calibration,
    DataError,
    Temperature,
    auroc,
    fit,
    fpr_at_95_tpr,
    measure,
    recalibrate,
)
from calibserve.calibrators.scores import SCORES
from support import ROOT
from support.data import synthetic
from support.miscalibrated import wavy


@pytest.mark.parametrize("options", [*({"method": method} for method in METHODS), {"shift": True}, {"per_class": True}])
def test_a_saved_calibration_answers_the_same(tmp_path, options):
    logits, labels = synthetic(400)
    calibration = fit(logits, labels, **options)
    calibration.save(tmp_path / "c.json")
    loaded = Calibration.load(tmp_path / "c.json")
    for approach in (1, 2, 3):
        np.testing.assert_equal(*(vars(each.predict(logits, approach)) for each in (loaded, calibration)))
    assert loaded == calibration


@pytest.fixture(scope="module")
def corrected():
    """A calibration with every optional part: both corrections, and a novelty detector on features."""
    logits, labels = wavy(4000)
    calibration = fit(logits, labels, per_class=True, features=logits[:, 0])
    assert [each.kind for each in calibration.corrections[3]] == ["class_terms", "image_temperature"]
    return calibration


@pytest.mark.parametrize(
    "spoil",
    [
        *(
            lambda saved, t=t: saved["maps"].update({"3": {"kind": "temperature", "t": t}})
            for t in (0, -1, float("nan"), float("inf"), None)
        ),
        lambda saved: saved.update(format=3),
        lambda saved: saved.update(maps={}),
        lambda saved: saved["references"].pop("1"),
        lambda saved: saved["references"]["1"][0].reverse(),
        lambda saved: saved["maps"].update({"3": {"kind": "spline", "knots": [1], "slopes": [1]}}),
        lambda saved: saved["maps"].update({"3": {"kind": "softplus", "a": 1, "b": 1e308, "c": 1e9}}),
        lambda saved: saved.update(classes=6),
        lambda saved: saved.update(chosen=None),
        lambda saved: saved.update(novelty=None),
        lambda saved: saved["corrections"]["3"][0].update(mixing=saved["corrections"]["3"][0]["bias"]),
        lambda saved: saved["corrections"]["3"][1].update(knots=saved["corrections"]["3"][1]["slopes"]),
        lambda saved: saved["guarantees"]["right"].pop("2"),
        lambda saved: saved["guarantees"]["right"].update({"2": saved["guarantees"]["doubts"]}),
        lambda saved: saved["guarantees"].update(doubts=saved["guarantees"]["thresholds"]),
        lambda saved: saved["guarantees"].update(of_truth=saved["guarantees"]["doubts"]),
    ],
)
def test_a_damaged_calibration_is_refused_at_load(corrected, spoil):
    saved = json.loads(corrected.model_dump_json())
    spoil(saved)
    with pytest.raises(DataError, match="not a calibration"):
        Calibration.parse(json.dumps(saved).encode())


@pytest.mark.parametrize("rows", [300, 5000])
def test_a_percentile_is_the_share_of_validation_rows_that_scored_lower(rows):
    logits, labels = synthetic(rows)
    calibration = fit(logits, labels)
    seen, fresh = calibration.predict(logits), calibration.predict(synthetic(100, seed=1)[0])
    for score in ("entropy", "variation_ratio", "mutual_information"):
        lower = (getattr(seen, score) < getattr(fresh, score)[:, None]).mean(1)
        assert getattr(fresh, f"{score}_percentile") == pytest.approx(lower, abs=1e-3)


@pytest.mark.parametrize("approach", Approach)
def test_serving_in_numpy_gives_what_fitting_in_torch_does(corrected, approach):
    logits = np.concatenate([wavy(200, seed=1)[0], 300 * wavy(20, seed=2)[0], np.zeros((1, 2, 5), np.float32)])
    served = corrected.predict(logits, approach)
    probabilities, scores = corrected.recalibration(approach).score(torch.tensor(logits))
    assert served.probabilities == pytest.approx(probabilities.numpy(), abs=1e-10)
    assert np.stack([getattr(served, name) for name in SCORES]) == pytest.approx(scores.numpy(), abs=1e-10)


@pytest.mark.parametrize("approach", Approach)
def test_a_row_gets_the_same_answer_alone_and_in_a_stack_of_many_chunks(corrected, approach):
    logits = np.tile(wavy(300, seed=1)[0], (1, 1000, 1))
    together = vars(corrected.predict(logits, approach, features=logits[:, 0]))
    for row in (0, 170, 299):
        for name, alone in vars(corrected.predict(logits[[row]], approach, features=logits[[row], 0])).items():
            assert alone[0].astype(float) == pytest.approx(together[name][row].astype(float), abs=1e-12), name


def test_the_nearest_format_1_has_the_maps_and_their_own_percentiles(corrected):
    saved = json.loads(corrected.as_format_1())
    assert saved.keys() == json.loads((ROOT / "tests/stored/format-1/calibration.json").read_bytes()).keys()
    assert (saved["format"], saved["method"]) == (1, corrected.chosen)
    older = Calibration.parse(corrected.as_format_1().encode())
    answer = older.predict(wavy(4000)[0])
    assert older.maps == corrected.maps
    assert np.sort(answer.entropy_percentile) == pytest.approx(np.linspace(0, 1, 4000), abs=2e-3)
    assert answer.accepted is answer.prediction_set is answer.novelty_percentile is None
    assert np.array_equal(answer.flagged, answer.entropy_percentile > 0.95)


@pytest.mark.parametrize(
    "options",
    [{"max_error": 0}, {"coverage": 1}, {"ood_percentile": float("nan")}, {"features": np.zeros((3, 5))}],
)
def test_a_predictions_options_are_checked(corrected, options):
    with pytest.raises(DataError, match=next(iter(options))):
        corrected.predict(wavy(4)[0], **options)


def test_tensors_give_tensors_and_inputs_are_left_alone():
    logits, labels = synthetic(200)
    tensor = torch.tensor(logits, requires_grad=True)
    assert isinstance(fit(tensor, labels).predict(tensor).entropy, torch.Tensor)
    assert isinstance(fit(logits, labels).predict(logits).entropy, np.ndarray)
    assert np.array_equal(logits, synthetic(200)[0])
    assert np.array_equal(tensor.detach(), logits)


def test_logits_of_another_kind_are_refused():
    logits, labels = synthetic(200)
    calibration = fit(logits, labels)
    for given, cause in [
        (logits[:, 0], "--no-dropout"),
        (logits[..., :3], "3 classes"),
        (torch.tensor(logits).log_softmax(-1), "raw logits"),
    ]:
        with pytest.raises(DataError, match=cause):
            calibration.predict(given, 1)
    assert calibration.predict(logits[:, :2]).probabilities.shape == (200, 5)


def test_figures_on_a_worked_example():
    probabilities = torch.tensor([[1.0, 0.0], [0.95, 0.05], [0.6, 0.4], [0.45, 0.55]], dtype=torch.float64)
    figures = measure(probabilities, torch.tensor([0, 1, 0, 1]))
    # 1.0 is in the last bin, and 0.6 in (0.5, 0.6].
    assert [(each.upper, each.rows) for each in figures.reliability] == [(0.6, 2), (1.0, 2)]
    assert (figures.overconfidence, figures.underconfidence) == pytest.approx((0.95 / 4, 0.85 / 4))
    assert (figures.ece, figures.mcs, figures.accuracy) == pytest.approx((0.45, 0.025, 0.75))
    assert figures.nll == pytest.approx(-np.log(0.05 * 0.6 * 0.55) / 4)
    assert figures.brier == pytest.approx(2 * (0.95**2 + 0.4**2 + 0.45**2) / 4)


def test_detection_figures_take_ood_as_positive_and_count_ties_half():
    assert auroc(torch.tensor([1.0, 2.0]), torch.tensor([2.0, 3.0])) == 0.875
    assert fpr_at_95_tpr(torch.arange(100.0), torch.arange(100.0) + 50) == 0.45


def test_chunks_side_by_side_give_each_rows_own_answer_and_leave_torchs_threads():
    logits = torch.randn(700, 50, 100, generator=torch.Generator().manual_seed(0))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        together = recalibrate(logits, Temperature(0.5), Approach.DIRECT).probabilities
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert torch.allclose(together, (0.5 * logits.double()).softmax(-1).mean(1), atol=1e-14)
