import itertools

import numpy as np
import pytest
from PIL import Image

from calibserve.models.architectures import ARCHITECTURES
from calibserve.models.training import loop
from calibserve.models.training.recipes import RECIPES
from calibserve.service.inference.predictor import Predictor
from support.data import encoded, picture, write_class_folders

SITES = {"small": 3, "resnet152": 4, "seresnet152": 4, "densenet161": 4, "xception": 1, "inception_resnet_v2": 1}


@pytest.fixture
def images(tmp_path):
    return write_class_folders(tmp_path / "images", ["a", "b"], 4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_trains_saves_loads_and_predicts(cli, images, architecture):
    depth = ["--layers", 1, 1, 1, 1] if SITES[architecture] == 4 else []
    recipe = ["--recipe", "paper", "--epochs", 1, "--batch-size", 4, "--learning-rate", 0.001]
    cli("train", images, "-o", "model", "--architecture", architecture, *depth, *recipe)
    predictor = Predictor.load("model", passes=4, engine="eager")
    sampler = predictor.model.sampler
    assert (sampler.model.labels, len(sampler.sites), sampler.engine_name) == (("a", "b"), SITES[architecture], "eager")
    assert sum(predictor.predict(encoded(picture())).predictions[0].probabilities) == pytest.approx(1)


def test_training_learns(cli, tmp_path):
    random = np.random.default_rng(0)
    for name, colour in {"blue": (0, 0, 150), "red": (150, 0, 0)}.items():
        (tmp_path / "set" / name).mkdir(parents=True)
        for index in range(32):
            Image.fromarray((random.integers(0, 100, (16, 16, 3)) + colour).astype(np.uint8)).save(
                f"set/{name}/{index}.png"
            )
    cli("train", "set", "-o", "model", "--input-size", 16, "--epochs", 5, "--batch-size", 8, "--learning-rate", 0.005)
    assert "accuracy 100.00%" in cli(
        "collect", "set", "-o", "v.npz", "--model", "model", "--passes", 2, "--engine", "plain"
    )


def test_a_resumed_run_ends_where_an_unbroken_one_does(cli, images, tmp_path, monkeypatch):
    options = ["--epochs", 3, "--batch-size", 4, "--input-size", 16, "--learning-rate", 0.01, "--device", "cpu"]
    cli("train", images, "-o", "whole", *options)
    calls, train_epoch = itertools.count(), loop._train_epoch

    def failing_once(*arguments):
        if next(calls) == 2:
            raise OSError("power cut")
        return train_epoch(*arguments)

    monkeypatch.setattr(loop, "_train_epoch", failing_once)
    cli("train", images, "-o", "broken", *options, fails=True)
    assert "other seed" in cli("train", images, "-o", "broken", *options, "--seed", 1, fails=True)
    assert "epoch 2/3" not in cli("train", images, "-o", "broken", *options)
    assert (tmp_path / "broken/weights.safetensors").read_bytes() == (
        tmp_path / "whole/weights.safetensors"
    ).read_bytes()
    assert "already holds a model" in cli("train", images, "-o", "whole", *options, fails=True)


def test_an_unreadable_image_is_named(cli, images):
    (images / "b" / "bad.png").write_text("text")
    assert "bad.png" in cli("train", images, "-o", "model", fails=True)


def test_cifar100_by_name_is_torchvisions_training_split(cli, tmp_path, monkeypatch):
    class Cifar100(list):
        classes, targets = ("x", "y"), (0, 1, 0, 1)

        def __init__(self, root, train, download):
            assert train
            super().__init__((picture(seed), target) for seed, target in enumerate(self.targets))

    monkeypatch.setattr("torchvision.datasets.CIFAR100", Cifar100)
    cli("train", "torchvision/cifar100", "-o", "model", "--epochs", 1)
    assert (tmp_path / "model" / "labels.txt").read_text() == "x\ny\n"


def test_the_papers_schedule():
    assert [RECIPES["paper"].learning_rate_at(epoch) for epoch in (0.5, 30, 60, 149)] == pytest.approx(
        [0.05, 0.1, 0.02, 0.004]
    )
