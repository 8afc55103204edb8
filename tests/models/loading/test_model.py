import os
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from calibserve.models.errors import ModelError
from calibserve.models.images.decoding import open_image
from calibserve.models.images.preprocessing import Normalise
from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler
from support.data import CLASSES, TINY, encoded, picture, write_model
from support.server import COMMAND


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model")


def edit(path, old, new):
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {"model": {f"module.{key}": value for key, value in state.items()}, "optimizer": {}},
        lambda state: {
            f"_orig_mod.module.{key}": value.double() for key, value in state.items() if "batches" not in key
        },
    ],
)
def test_weights_as_people_save_them(folder, wrap):
    expected = load_model(str(folder)).fingerprint()
    torch.save(wrap(load_file(folder / "weights.safetensors")), folder / "w.pth")
    edit(folder / "model.toml", "weights.safetensors", "w.pth")
    assert load_model(str(folder)).fingerprint() == expected


def test_the_fingerprint_follows_weights_and_preprocessing(tmp_path):
    folders = [
        write_model(tmp_path / "a"),
        write_model(tmp_path / "b", seed=1),
        write_model(tmp_path / "c", card="resize = 20"),
    ]
    assert len({load_model(str(folder)).fingerprint() for folder in folders}) == 3


def test_text_files_as_windows_saves_them(folder):
    for name in ("model.toml", "labels.txt"):
        text = (folder / name).read_text(encoding="utf-8")
        (folder / name).write_bytes(text.replace("\n", " \r\n\r\n").encode("utf-8-sig"))
    assert load_model(str(folder / "model.toml")).labels == CLASSES


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("model.toml", "mean = [0.5, 0.5, 0.5]", "", "mean: Field required"),
        ("model.toml", "input_size", "inputsize", "inputsize"),
        ("model.toml", "0.25, 0.25, 0.25", "0,25, 0,25, 0,25", "std"),
        ("model.toml", "0.5, 0.5, 0.5", "125, 123, 114", "divide them by 255"),
        ("model.toml", "0.5, 0.5, 0.5]\nstd = [0.25, 0.25,", "0.5]\nstd = [", "1 channel"),
        ("model.toml", '"net.py:build"', "net.py:build", "not valid TOML"),
        ("model.toml", "net.py:build", "net.py:make", "no attribute 'make'"),
        ("model.toml", "net.py:build", "resnet18", "FACTORY"),
        ("model.toml", "weights.safetensors", "gone.pt", "does not exist"),
        ("model.toml", "25]\n", "25]\n[arguments]\nclasses = 7", r"8.weight \[5, 32\] for \[7, 32\]"),
        ("net.py", "nn.Flatten(), ", "nn.Flatten(), nn.Identity(), ", "missing: 9.weight, 9.bias; 2 unexpected: 8."),
        ("labels.txt", "cat", "Classes\ncat", "6 labels and the network has 5"),
    ],
)
def test_a_wrong_card_is_explained(folder, file, old, new, cause):
    edit(folder / file, old, new)
    with pytest.raises(ModelError, match=cause):
        load_model(str(folder))


def test_a_pickled_network_is_not_opened(folder):
    torch.save(torch.nn.Linear(2, 2), folder / "w.pt")
    edit(folder / "model.toml", "weights.safetensors", "w.pt")
    with pytest.raises(ModelError, match="state_dict"):
        load_model(str(folder))


def test_a_grey_model(tmp_path):
    folder = write_model(tmp_path, TINY.replace("Conv2d(3", "Conv2d(1"))
    edit(folder / "model.toml", "0.5, 0.5, 0.5]\nstd = [0.25, 0.25,", "0.5]\nstd = [")
    model = load_model(str(folder))
    pixels = model.preprocessing(open_image(encoded(picture(size=(16, 16)))))
    assert np.array_equal(pixels[..., 0], picture(size=(16, 16)).convert("L"))
    assert Sampler(model, SamplerOptions(device="cpu"))(pixels[None]).logits.shape == (1, 32, 5)


@pytest.mark.parametrize("architecture", ["models.tiny:build", "../models/tiny.py:build"])
def test_inside_a_repository_with_its_own_models_package(tmp_path, architecture):
    folder = write_model(tmp_path / "release")
    (tmp_path / "models").mkdir()
    (folder / "net.py").rename(tmp_path / "models" / "layers.py")
    (tmp_path / "models" / "__init__.py").touch()
    (tmp_path / "models" / "tiny.py").write_text("from .layers import build\nimport models.layers")
    edit(folder / "model.toml", "net.py:build", architecture)
    picture().save(tmp_path / "a.png")
    printed = subprocess.check_output([COMMAND, "predict", "a.png", "--model", "release"], cwd=tmp_path, text=True)
    assert "gnu" in printed


def test_a_timm_architecture_in_a_card_downloads_nothing(folder, monkeypatch):
    import timm

    save_file(timm.create_model("resnet10t", num_classes=5).state_dict(), folder / "weights.safetensors")
    edit(folder / "model.toml", '"net.py:build"', '"timm/resnet10t"\narguments = {num_classes = 5, drop_rate = 0.2}')
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("connected"))
    sampler = Sampler(load_model(str(folder)), SamplerOptions(device="cpu", engine="eager"))
    assert [site.draw.rate for site in sampler.sites] == [0.2]  # timm calls dropout as a function.


@pytest.mark.skipif(not os.environ.get("CALIBSERVE_TEST_ALL"), reason="downloads a model; set CALIBSERVE_TEST_ALL=1")
def test_a_hub_model_brings_timms_preprocessing_and_labels(tmp_path):
    import timm

    model = load_model("timm/resnet18.a1_in1k")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    for size in [(500, 375), (231, 640), (64, 64)]:
        ours = Normalise(model.preprocessing)(
            torch.tensor(model.preprocessing(open_image(encoded(picture(size=size)))))[None]
        )
        assert (ours[0] - transform(picture(size=size))).abs().max() < 1e-5
    assert Sampler(model, SamplerOptions(add_dropout="head:0.2", device="cpu")).plain_because is None
