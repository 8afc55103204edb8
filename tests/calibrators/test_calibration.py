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
from support.data import synthetic


@pytest.mark.parametrize(("method", "shift"), [*((method, False) for method in METHODS), ("sp-ts", True)])
def test_a_saved_calibration_answers_the_same(tmp_path, method, shift):
    logits, labels = synthetic(400)
    calibration = fit(logits, labels, method, shift=shift)
    calibration.save(tmp_path / "c.json")
    loaded = Calibration.load(tmp_path / "c.json")
    for approach in (1, 2, 3):
        assert np.array_equal(
            loaded.predict(logits, approach).probabilities, calibration.predict(logits, approach).probabilities
        )
    assert loaded == calibration


@pytest.mark.parametrize(
    "spoil",
    [
        *(lambda saved, t=t: saved["maps"]["3"].update(t=t) for t in (0, -1, float("nan"), float("inf"), None)),
        lambda saved: saved.update(format=3),
        lambda saved: saved.update(maps={}),
        lambda saved: saved["references"].pop("1"),
        lambda saved: saved["references"]["1"][0].reverse(),
        lambda saved: saved["maps"].update({"3": {"kind": "spline", "knots": [1], "slopes": [1]}}),
        lambda saved: saved["maps"].update({"3": {"kind": "softplus", "a": 1, "b": 1e308, "c": 1e9}}),
    ],
)
def test_a_damaged_calibration_is_refused_at_load(spoil):
    saved = json.loads(fit(*synthetic(200), "ts").model_dump_json())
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
