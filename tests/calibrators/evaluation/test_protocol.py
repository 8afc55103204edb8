import json
import re

import numpy as np
import pytest
import torch

from calibserve.calibrators import ValidationSet, evaluate, fit, measure
from calibserve.calibrators.evaluation.protocol import HELD_OUT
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


def test_the_command_prints_json_and_writes_a_self_contained_report(cli, tmp_path):
    logits, labels = synthetic(400)
    np.savez("in.npz", logits=logits, labels=labels)
    np.save("out.npy", 0.2 * synthetic(300, seed=1)[0].transpose(1, 0, 2))
    name = "<script>$\\x$"
    printed = cli(
        "evaluate", "in.npz", "--ood", f"{name}=out.npy", "--splits", 2, "--shift", "--json", "--report", "r.html"
    )
    results = json.loads(printed)["results"]
    assert len(results) == 4 * 9
    assert all(result["ood"][name]["entropy_auroc"]["mean"] > 0.9 for result in results)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 8
    assert "table 1" in page
    assert "table 3" in page
    assert "AUROC" in cli("evaluate", "in.npz", "--ood", "far=out.npy", "--splits", 1, "--method", "ts")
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
        "--json",
    )
    plain = next(
        each for each in json.loads(printed)["results"] if (each["setting"], each["method"]) == ("approach 1", "none")
    )
    assert plain["ood"]["svhn"]["entropy_auroc"]["mean"] == pytest.approx(0.7712, abs=0.01)
