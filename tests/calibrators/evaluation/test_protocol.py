import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from calibserve.calibrators import METHODS, Policy, ValidationSet, evaluate, fit, measure
from calibserve.calibrators.evaluation.figures import noise_ece
from calibserve.calibrators.evaluation.findings import findings
from calibserve.calibrators.evaluation.results import HELD_OUT
from calibserve.calibrators.validation_set import UnlabelledSet
from support.data import synthetic


def test_a_result_is_the_mean_of_its_seeded_splits():
    data = ValidationSet.of(*synthetic(500))
    results = {(each.setting, each.method): each for each in evaluate(data, methods=["ts"], splits=3).results}
    by_hand = []
    for fitted, test in map(data.split, range(3)):
        assert (len(fitted), len(test)) == (400, 100)
        by_hand.append(
            measure(fit(fitted.logits, fitted.labels, "ts").predict(test.logits, 2).probabilities, test.labels).ece
        )
    assert results["approach 2", "ts"].figures[HELD_OUT]["ece"].mean == pytest.approx(np.mean(by_hand))
    assert results["approach 3", "ts"].figures[HELD_OUT]["entropy_fell"].mean == 0
    assert results["point", "ts"].figures[HELD_OUT]["homogenised"].mean == 1


def test_probabilities_get_only_the_shift_invariant_rows():
    logits, labels = synthetic(300)
    evaluation = evaluate(ValidationSet.of(torch.tensor(logits).softmax(-1), labels), methods=["ts", "sp-1"], splits=1)
    assert [each.setting for each in evaluation.results if each.method == "sp-1"] == ["point", "approach 3"]


def test_the_decisions_are_those_of_a_refit_on_the_same_split():
    data, policy = ValidationSet.of(*synthetic(1500, t=1.5)), Policy(max_error=0.15, coverage=0.7, ood_percentile=0.9)
    foreign = torch.tensor(synthetic(200, seed=1)[0]) * 0.3
    decisions = evaluate(data, {"flat": foreign}, methods=["ts"], splits=1, policy=policy).decisions
    fitted, test = data.split(0)
    calibration = fit(fitted.logits, fitted.labels, "ts")
    inside, outside = (calibration.predict(each, **vars(policy)) for each in (test.logits, foreign))
    wrong = inside.probabilities.argmax(1) != test.labels

    def mean(values):
        return pytest.approx(values.double().mean().item())

    assert vars(decisions.accept[-1]) == {
        "max_error": 0.15,
        "share_accepted": mean(inside.accepted),
        "error": mean(wrong[inside.accepted]),
    }
    assert (decisions.sets[0].coverage, decisions.sets[0].mean_size) == (0.7, mean(inside.prediction_set.sum(1)))
    assert decisions.ood["flat"].scores["novelty"].flagged == mean(outside.flagged)
    assert decisions.ood["flat"].scores["entropy"].flagged == mean(outside.entropy_percentile > 0.9)
    assert decisions.held_out_flagged == mean(inside.flagged)
    assert decisions.error_curve[-1] == (1, mean(wrong))


def test_features_and_the_pass_without_dropout_are_used_where_a_set_has_them():
    logits, labels = synthetic(500)
    features = torch.randn(500, 6, generator=torch.Generator().manual_seed(0)) + 3
    data = ValidationSet.of(logits, labels, features=features, early_features=4)
    data = replace(data, dropout_off=data.logits.mean(1))
    ood = {
        "whole": UnlabelledSet(data.logits, features=9 * features, dropout_off=data.dropout_off),
        "bare": data.logits,
    }
    evaluation = evaluate(data, ood, methods=["ts", "auto"], splits=1)
    whole, bare = evaluation.decisions.ood.values()
    assert (whole.detector, whole.scores["novelty"].flagged, bare.detector) == ("features", 1, "logits")
    assert bare.scores["novelty"].auroc == pytest.approx(0.5, abs=0.1)
    assert "100% of whole" in findings(evaluation)[3]
    assert "For bare it had only logits" in findings(evaluation)[3]

    off = [each for each in evaluation.as_json()["results"] if each["setting"] == "dropout off"]
    assert [(each["method"], list(each["ood"])) for each in off] == [("none", ["whole"]), ("auto", ["whole"])]
    test = data.split(0)[1]
    assert off[0]["nll"]["mean"] == pytest.approx(measure(test.dropout_off.softmax(-1), test.labels).nll)


@pytest.mark.parametrize("rows", [70, 2000])
def test_the_noise_ece_is_what_a_calibrated_model_shows(rows):
    probabilities = torch.tensor(synthetic(rows, passes=1)[0][:, 0]).softmax(-1)
    labellings = torch.multinomial(probabilities, 200, True, generator=torch.Generator().manual_seed(1))
    shown = np.mean([measure(probabilities, labels).ece for labels in labellings.T])
    assert noise_ece(probabilities.amax(1)) == pytest.approx(shown, rel=0.15)


@pytest.mark.parametrize(
    ("rows", "t", "phrases"),
    [
        (
            350,
            1,
            ["neither gap is large enough", "cannot certify", "every figure here is rough"],
        ),
        (4000, 0.5, ["no measurable gap is left", "as a whole better", "No foreign images"]),
        (4000, 3, ["as a whole better", "of images can be accepted"]),
    ],
)
def test_the_findings_claim_only_what_the_rows_can_show(rows, t, phrases):
    data = ValidationSet.of(*synthetic(rows, passes=1, t=t))
    text = " ".join(findings(evaluate(data, methods=["ts"], splits=5)))
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert "worse" not in text


def test_the_command_prints_json_and_writes_a_self_contained_report(cli, tmp_path):
    logits, labels = synthetic(400)
    np.savez("in.npz", logits=logits, labels=labels)
    np.save("out.npy", 0.2 * synthetic(300, seed=1)[0].transpose(1, 0, 2))
    name = "<script>$\\x$"
    printed = cli(
        "evaluate", "in.npz", "--ood", f"{name}=out.npy", "--splits", 1, "--shift", "--json", "--report", "r.html"
    )
    results = json.loads(printed)["results"]
    assert len(results) == 4 * (1 + len(METHODS) + 3)
    assert all(result["ood"][name]["entropy_auroc"]["mean"] > 0.9 for result in results)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * (3 + 5 + 3 * 6)
    assert page.index("go to review") < page.index("<img") < page.index("<table") < page.index("table 1")
    assert "point (one pass, dropout on)" in page
    assert "table 3" in page
    text = cli("evaluate", "in.npz", "--ood", "far=out.npy", "--splits", 1, "--method", "ts", "--max-error", 0.3)
    assert "AUROC" in text
    assert "at most 30%" in text
    np.save("single.npy", logits[:, 0])
    assert "passes" in cli("evaluate", "in.npz", "--ood", "x=single.npy", fails=True)


def test_the_published_uncalibrated_figures_are_reproduced(cli, test_data):
    folder = test_data / "logits"
    for name, ece in {"cifar100-resnet20": 0.103, "cifar100-repvgg-a2": 0.056, "cifar10-vgg19": 0.050}.items():
        arrays = np.load(folder / f"{name}.npz")
        figures = measure(torch.tensor(arrays["logits"]).softmax(-1), torch.tensor(arrays["labels"]), bins=15)
        assert figures.ece == pytest.approx(ece, abs=6e-4)
    printed = cli(
        "evaluate",
        folder / "cifar100-dropout.npz",
        "--ood",
        f"svhn={folder / 'svhn-dropout.npz'}",
        "--method",
        "ts",
        "--splits",
        5,
        "--json",
    )
    plain = next(
        each for each in json.loads(printed)["results"] if (each["setting"], each["method"]) == ("approach 1", "none")
    )
    assert plain["ood"]["svhn"]["entropy_auroc"]["mean"] == pytest.approx(0.7712, abs=0.01)
