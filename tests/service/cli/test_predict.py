import csv
import json
import os
import weakref
from pathlib import Path

import pytest

from calibserve.service.cli.main import main
from calibserve.service.inference.predictor import Predictor
from support.data import encoded, picture, validation_file

NAMES = ["007", "=1+1.png", "a.png", "cut.png", "line\nbreak, é.png", os.fsdecode(b"z\xff.png")]


@pytest.fixture
def predict(capsys, tiny_model, tmp_path, monkeypatch):
    """Runs `predict` in a folder of awkwardly named images, one of them damaged. Returns the status and the output."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        Path(name).write_bytes(encoded(picture(seed))[: 60 if name == "cut.png" else None])

    def run(*arguments):
        status = main(["predict", *arguments, "--model", str(tiny_model), "--engine", "plain", "--passes", "4"])
        return status, *capsys.readouterr()

    return run


def test_json_is_one_document_that_names_each_file_and_goes_on_past_a_damaged_one(predict):
    status, printed, errors = predict(".", "gone.png", "--json")
    answer = json.loads(printed)
    assert list(answer) == ["model", "passes", "calibration", "predictions"]
    assert [each["file"] for each in answer["predictions"]] == [*NAMES[:-1], r"z\xff.png", "gone.png"]
    assert [each["file"] for each in answer["predictions"] if "error" in each] == ["cut.png", "gone.png"]
    assert (status, "2 of 7 files could not be read" in errors) == (1, True)
    status, alone, _ = predict(NAMES[4], "--json")
    assert status == 0
    assert json.loads(alone)["predictions"][0]["probabilities"] == pytest.approx(
        answer["predictions"][4]["probabilities"]
    )


def test_csv_has_a_row_for_each_file_and_names_stay_text(predict, cli):
    Path("v.npz").write_bytes(validation_file())
    cli("fit", "v.npz", "--method", "ts", "-o", "c.json")
    assert predict(".", "--csv", "out.csv", "--calibration", "c.json")[0] == 1
    with Path("out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == ["./007", "./=1+1.png", *NAMES[2:-1], r"z\xff.png"]
    assert ("damaged" in rows[3]["error"], rows[3]["label"]) == (True, "")
    (expected,) = json.loads(predict("a.png", "--json", "--calibration", "c.json")[1])["predictions"]
    assert (rows[2]["label"], rows[2]["decision"], rows[2]["error"]) == (expected["label"], expected["decision"], "")
    assert float(rows[2]["confidence"]) == pytest.approx(expected["confidence"])
    assert float(rows[2]["novelty_percentile"]) == pytest.approx(expected["ood"]["novelty_percentile"])
    assert rows[2]["prediction_set"].split(" | ") == [each["label"] for each in expected["prediction_set"]]

    _, table, source = predict("a.png", "--calibration", "c.json")
    assert all(part in table for part in (expected["decision"], "{" + expected["label"]))
    assert "version 1 (ts)" in source
    assert not Path("calibserve.db").exists()


def test_only_damaged_files_still_give_rows(predict):
    status, table, _ = predict("cut.png")
    assert (status, "cut.png  error: the image is truncated" in table) == (1, True)


def test_a_forgotten_csv_name_overwrites_no_image(predict):
    before = Path("a.png").read_bytes()
    assert "would be overwritten" in predict("007", "--csv", "a.png")[2]
    assert Path("a.png").read_bytes() == before


def test_rows_are_written_as_they_come_and_answers_are_not_kept(predict, monkeypatch):
    for index in range(200):
        Path(f"{index}.png").symlink_to("a.png")
    answers, kept, answer_pixels = [], [], Predictor.answer_pixels

    def watched(*arguments):
        kept.append(sum(answer() is not None for answer in answers))
        batch = answer_pixels(*arguments)
        answers.extend(map(weakref.ref, batch))
        return batch

    monkeypatch.setattr(Predictor, "answer_pixels", watched)
    for output in (["--csv", "out.csv"], ["--json"], []):
        predict(".", "--no-dropout", *output)
    assert len(answers) == 3 * 205
    assert max(kept) <= 64


def test_two_models_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--model", "a", "--model=b"])
    assert "--model is given twice" in capsys.readouterr().err
