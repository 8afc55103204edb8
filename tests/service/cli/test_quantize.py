import json
import shutil

import numpy as np

from calibserve.calibrators import Calibration
from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler
from support.data import picture, write_model

LABELS = ("a", "b", "c", "d", "e")
# Hides the image in a tiny change to a large constant. Rounding the next layer's input then loses the image.
FRAGILE = """
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.dropout = nn.Linear(12, 12, False), nn.Linear(12, 5, False), nn.Dropout(0.05)

        def layer(self, layer, x, fragile):
            return (layer(x / 100 + 10) - layer.weight.sum(1) * 10) * 100 if fragile else layer(x)

        def forward(self, x):
            x = self.layer(self.first, nn.functional.adaptive_avg_pool2d(x, 2).flatten(1), {first})
            return self.layer(self.second, self.dropout(x), True)

    build = Net
"""


def labelled_by(model_folder, root, count=160):
    """Pictures in the folders of the classes that the model gives them, except for every tenth."""
    sampler = Sampler(load_model(str(model_folder)), SamplerOptions(engine="plain", passes=2))
    pictures = [picture(seed, (16, 16)) for seed in range(count)]
    classes = sampler.without_dropout(np.stack(pictures)).argmax(1)
    for index, (image, number) in enumerate(zip(pictures, classes.tolist(), strict=True)):
        folder = root / LABELS[(number + (index % 10 == 0)) % 5]
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{index}.png")
    return root


def test_a_sensitive_layer_stays_in_floating_point_and_the_folder_stands_alone(cli, tmp_path):
    model = write_model(tmp_path / "model", FRAGILE.format(first=False), labels=LABELS)
    images, original = labelled_by(model, tmp_path / "images"), load_model(str(model)).fingerprint()
    flags = "--passes", 4, "--precision", "float32"
    report = json.loads(cli("quantize", images, "--model", model, "-o", "int8", "--json", *flags))
    assert (report["float_layers"], report["held_out_images"]) == (["second.weight"], 120)
    assert (report["original"]["precision"], report["int8"]["precision"]) == ("float32", "int8")
    assert report["int8"]["accuracy"] >= report["original"]["accuracy"] - 0.01 > 0.7

    shutil.rmtree(model)
    moved = shutil.move("int8", tmp_path / "moved")
    assert Calibration.load(moved / "calibration.json").fingerprint == report["fingerprint"] != original
    answer = json.loads(cli("predict", next(images.glob("*/1.png")), "--model", moved, "--json", "--passes", 4))
    assert answer["calibration"]["version"] == 1


def test_a_model_that_would_lose_accuracy_is_refused_and_nothing_is_written(cli, tmp_path):
    model = write_model(tmp_path / "model", FRAGILE.format(first=True), labels=LABELS)
    images = labelled_by(model, tmp_path / "images")
    error = cli("quantize", images, "--model", model, "-o", "int8", "--passes", 4, "--engine", "eager", fails=True)
    assert "points of accuracy" in error
    assert {each.name for each in tmp_path.iterdir()} == {"model", "images"}


def test_mistakes_are_explained(cli, tmp_path):
    model = write_model(tmp_path / "model", labels=LABELS)
    arguments = "quantize", labelled_by(model, tmp_path / "images", count=20), "--model", model, "-o"
    assert "exists already" in cli(*arguments, model, fails=True)
    assert "cannot write" in cli(*arguments, "no/such/folder", fails=True)
    assert "plain path" in cli(*arguments, "int8", "--engine", "plain", fails=True)
    assert "too few" in cli(*arguments, "int8", "--engine", "eager", fails=True)
