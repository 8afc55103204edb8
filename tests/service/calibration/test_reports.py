import json

import pytest

from calibserve.calibrators import Calibration, Policy, ValidationSet, fit, run_trial
from calibserve.service.calibration.reports import calibration_report, calibration_summary
from support import ROOT
from support.data import synthetic
from support.miscalibrated import biased, wavy


def test_the_tables_say_what_new_images_get():
    calibration, policy = run_trial(ValidationSet.of(*wavy(4000))).calibration, Policy(max_error=0.15, coverage=0.87)
    report = json.loads(json.dumps(calibration_report(calibration, policy), allow_nan=False))
    assert report["chosen"]["3"].endswith("then a temperature for each image")
    assert (report["novelty"], report["parameters"]["3"]["homogenizing"]) == ("logits", False)
    logits, _ = wavy(4000, seed=1)
    for approach, tables in report["guarantees"].items():
        assert [row["max_error"] for row in tables["accept"]] == [0.01, 0.02, 0.05, 0.1, 0.15]
        for row in tables["accept"]:
            answer = calibration.predict(logits, int(approach), max_error=row["max_error"])
            assert row["share_accepted"] == pytest.approx(answer.accepted.mean(), abs=0.04)
            assert (row["rows_needed"] is None) == answer.accepted.any()
        for row in tables["sets"]:
            answer = calibration.predict(logits, int(approach), coverage=row["coverage"])
            assert row["mean_size"] == pytest.approx(answer.prediction_set.sum(1).mean(), rel=0.05)
    summary = calibration_summary(calibration, policy)
    assert all(words in summary for words in ("It chose", "error allowed", "15%", "mean set size", "87%"))


def test_too_few_rows_are_told_about_how_many_it_takes():
    policy = Policy(max_error=0.02)
    report = calibration_report(fit(*synthetic(200, t=1.5), approaches=[3]), policy)
    needed = report["guarantees"]["3"]["accept"][1]["rows_needed"]
    assert 500 <= needed <= 5000
    assert f"every decision is review. It would take about {needed:,} rows" in report["notes"][0]
    enough = calibration_report(fit(*synthetic(2 * needed, t=1.5), approaches=[3]), policy)
    assert enough["guarantees"]["3"]["accept"][1]["share_accepted"] > 0


def test_per_class_terms_are_suggested_in_a_note():
    calibration = run_trial(ValidationSet.of(*biased(1000)), "ts", [3]).calibration
    assert any("--per-class" in note for note in calibration_report(calibration)["notes"])


def test_a_format_1_calibration_reports_no_guarantees():
    report = calibration_report(Calibration.load(ROOT / "tests/stored/format-1/calibration.json"))
    assert report["guarantees"] is report["novelty"] is None
