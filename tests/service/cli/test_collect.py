"""`collect`, and `fit` and `evaluate` on folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from calibserve.calibrators import read_validation
from support.data import CLASSES, write_class_folders, write_model

LINEAR = """
    from torch import nn

    def build():
        return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Dropout(0.1), nn.Linear(48, 12, bias=False))
"""
PATTERNS = np.random.default_rng(0).choice([-1.0, 1.0], (12, 3, 4, 4))
QUICK = ("--engine", "plain", "--passes", 2, "--device", "cpu")


@pytest.fixture(scope="module")
def twelve(tmp_path_factory):
    """A model of twelve classes, with no names for them, that recognises what `write_patterns` draws."""
    folder = write_model(tmp_path_factory.mktemp("twelve"), LINEAR)
    save_file({"3.weight": torch.tensor(PATTERNS).float().flatten(1)}, folder / "weights.safetensors")
    card = folder / "model.toml"
    card.write_text(card.read_text().replace('labels = "labels.txt"', "").replace("= 16", "= 4"))
    return "--model", folder, *QUICK


def write_patterns(root, names, count=1, noise=0, seed=0):
    """Images of class i go in the folder `names[i]`."""
    random = np.random.default_rng(seed)
    for pattern, name in zip(PATTERNS, names, strict=False):
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            levels = (128 + 20 * pattern + noise * random.normal(size=pattern.shape)).clip(0, 255)
            Image.fromarray(levels.astype(np.uint8).transpose(1, 2, 0)).save(f"{root}/{name}/{index}.png")


NUMBERS = [str(number) for number in range(12)]
ORDERS = {
    "numeric": NUMBERS,
    "as ImageFolder": sorted(NUMBERS),
    "padded": [name.zfill(2) for name in NUMBERS],
    "from one": [str(number) for number in range(1, 13)],
    "from one, as ImageFolder": sorted(str(number) for number in range(1, 13)),
    "with a stem": [f"class_{name}" for name in NUMBERS],
    "some, as ImageFolder": sorted(NUMBERS)[:11],
    "names": list("abcdefghijkl"),
}


@pytest.mark.parametrize("order", ORDERS)
def test_folders_are_put_in_the_order_that_the_model_was_trained_in(cli, twelve, order):
    write_patterns("images", ORDERS[order])
    assert "accuracy 100.00%" in cli("collect", "images", "-o", "v.npz", *twelve)


def test_an_order_that_cannot_be_told_is_refused(cli, twelve):
    write_patterns("images", NUMBERS[::-1])
    error = cli("collect", "images", "-o", "v.npz", *twelve, fails=True)
    assert all(part in error for part in ("numeric order", "ImageFolder's", "`labels`"))


def test_a_damaged_file_is_named_and_left_out_and_the_rest_is_saved(cli, twelve):
    write_patterns("images", ORDERS["names"])
    Image.open("images/a/0.png").save("images/a/no-suffix", "TIFF")
    Path("images/a/cut.png").write_bytes(Path("images/a/0.png").read_bytes()[:60])
    printed = cli("collect", "images", "-o", "v.npz", *twelve)
    assert "logits [13, 2, 12], accuracy 100.00%.\nLeft out 1 file" in printed
    assert "images/a/cut.png" in printed
    data = read_validation("v.npz")
    assert data.files[:3] == ("images/a/0.png", "images/a/no-suffix", "images/b/0.png")
    assert torch.equal(data.dropout_off.argmax(1), data.labels)
    assert (len(data.features), data.early_features > 0, bool(data.dropout_digest)) == (13, True, True)


def test_a_manifest_gives_what_the_folders_do(cli, tiny_model):
    write_class_folders(Path("images"), CLASSES[:3], 2)
    options = ("--model", tiny_model, *QUICK)
    cli("collect", "images", "-o", "folders.npz", *options)
    for label in (lambda index: CLASSES[index].upper(), str):
        rows = [f"images/{CLASSES[index]}/{number}.png,{label(index)}\n" for index in range(3) for number in range(2)]
        Path("m.csv").write_text("".join(["path,label\n", "gone.png," + label(1) + "\n", *rows]), encoding="utf-8")
        assert "Left out 1" in cli("collect", "m.csv", "-o", "manifest.npz", *options)
        assert read_validation("manifest.npz").digest() == read_validation("folders.npz").digest()
    Path("m.csv").write_text("images/cat/0.png,yak")
    assert "no label is named after a class" in cli("collect", "m.csv", "-o", "v.npz", *options, fails=True)
    shutil.copy("images/cat/0.png", "images")
    assert "in no class folder" in cli("collect", "images", "-o", "v.npz", *options, fails=True)


def test_fit_and_evaluate_take_folders(cli, twelve):
    write_patterns("images", ORDERS["names"], count=10, noise=70)
    write_class_folders(Path("other"), ["x"], 5)
    cli("collect", "images", "-o", "v.npz", *twelve)
    fit = ("--method", "ts", "--json", "--max-error", 0.3, "--coverage", 0.7, *twelve)
    report = json.loads(cli("fit", "images", "-o", "c.json", *fit))
    assert report == json.loads(cli("fit", "v.npz", *fit))
    assert report["novelty"] == "features"
    assert 0.3 in [row["max_error"] for row in report["guarantees"]["3"]["accept"]]
    assert 0.7 in [row["coverage"] for row in report["guarantees"]["3"]["sets"]]
    answer = json.loads(cli("predict", "images/c/0.png", "--json", "--calibration", "c.json", *twelve))
    assert answer["calibration"]["method"] == "ts"

    evaluate = ("--ood", "far=other", "--splits", 1, "--method", "ts")
    assert "far" in cli("evaluate", "images", *evaluate, *twelve)
    assert "no class folders" in cli("fit", "other/x", *twelve, fails=True)
    assert "another model" in cli("evaluate", "v.npz", *evaluate, *twelve, "--add-dropout", "head:0.1", fails=True)
