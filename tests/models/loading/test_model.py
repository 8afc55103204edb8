import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from calibserve.models.errors import ModelError
from calibserve.models.images.decoding import open_image
from calibserve.models.loading.model import load_model
from calibserve.models.loading.saving import save_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler
from support.data import CLASSES, TINY, encoded, picture, write_model
from support.server import COMMAND


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model")


def edit(path, old, new):
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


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
        ("model.toml", "input_size = 16", "input_size = 16\nresize = 8", "at least input_size"),
        ("model.toml", "input_size = 16", "input_size = 16\noutput = 2", "outputs are"),
        ("model.toml", "25]\n", "25]\n[arguments]\noutput = 1", r"below \[arguments\]"),
        ("net.py", "from torch", "raise SystemExit(2)\nfrom torch", "SystemExit"),
        ("labels.txt", "cat", "Classes\ncat", "6 labels and the network has 5"),
    ],
)
def test_a_wrong_card_is_explained(folder, file, old, new, cause):
    edit(folder / file, old, new)
    with pytest.raises(ModelError, match=cause):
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
    command = [COMMAND, "predict", "a.png", "--model", "release", "--engine", "plain"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "gnu" in printed


def test_a_timm_architecture_in_a_card_downloads_nothing(folder, monkeypatch):
    import timm

    save_file(timm.create_model("resnet10t", num_classes=5).state_dict(), folder / "weights.safetensors")
    edit(folder / "model.toml", '"net.py:build"', '"timm/resnet10t"\narguments = {num_classes = 5, drop_rate = 0.2}')
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("connected"))
    sampler = Sampler(load_model(str(folder)), SamplerOptions(device="cpu", engine="eager"))
    assert [site.draw.rate for site in sampler.sites] == [0.2]  # timm calls dropout as a function.


def test_a_network_with_no_head_is_not_served_as_a_classifier(tmp_path):
    for name, body in {
        "timm": "import timm; return timm.create_model('test_resnet', num_classes=0)",
        "identity": "import torchvision as tv; n = tv.models.shufflenet_v2_x0_5(); n.fc = nn.Identity(); return n",
    }.items():
        folder = write_model(tmp_path / name, f"from torch import nn\ndef build():\n    {body}")
        with pytest.raises(ModelError, match="no classification head"):
            load_model(str(folder))


def test_a_factory_may_load_its_own_weights_but_not_leave_them_random(folder):
    expected = load_model(str(folder)).fingerprint()
    edit(folder / "model.toml", 'weights = "weights.safetensors"', "")
    with pytest.raises(ModelError, match="names no `weights`.*random"):
        load_model(str(folder))
    with (folder / "net.py").open("a") as code:
        code.write(
            "def trained():\n"
            "    import pathlib, safetensors.torch\n"
            "    file = pathlib.Path(__file__).with_name('weights.safetensors')\n"
            "    safetensors.torch.load_model(net := build(), file)\n"
            "    return net\n"
        )
    edit(folder / "model.toml", ":build", ":trained")
    model = load_model(str(folder))
    assert model.fingerprint() == expected
    save_model(model, folder.parent / "copy")
    assert load_model(str(folder.parent / "copy")).fingerprint() == expected


def test_an_oblong_input(folder):
    square = load_model(str(folder)).fingerprint()
    edit(folder / "model.toml", "input_size = 16", "input_size = [16, 16]")
    assert load_model(str(folder)).fingerprint() == square
    edit(folder / "model.toml", "[16, 16]", "[8, 24]")
    model = load_model(str(folder))
    pixels = model.preprocessing(open_image(encoded(picture(size=(24, 8)))))
    assert np.array_equal(pixels, picture(size=(24, 8)))
    assert Sampler(model, SamplerOptions(device="cpu", engine="eager"))(pixels[None]).logits.shape == (1, 32, 5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["ONNX", "TorchScript"])
def test_an_exported_model_is_explained_however_it_is_named(tmp_path, kind):
    file = tmp_path / ("net.onnx" if kind == "ONNX" else "net.pt")
    if kind == "ONNX":
        file.write_bytes(b"\x08\x09\x12\x07pytorch")
    else:
        torch.jit.script(torch.nn.Linear(2, 2)).save(file)
    for name, card in [(file, ""), (tmp_path, ""), (tmp_path, "weights"), (tmp_path, "architecture")]:
        if card:
            (tmp_path / "model.toml").write_text(f'{card} = "{file.name}"')
        with pytest.raises(ModelError, match=f"{kind} file.*needs the PyTorch network.*--model none"):
            load_model(str(name))


def test_a_saved_model_stands_alone_and_its_quantization_is_in_its_fingerprint(folder, tmp_path):
    (folder / "net.py").rename(folder / "saved_layers.py")
    (folder / "net.py").write_text("from saved_layers import build")
    model = load_model(str(folder))
    save_model(model, tmp_path / "copy")
    assert {file.name for file in (tmp_path / "copy").glob("*.py")} == {"net.py", "saved_layers.py"}
    copy = load_model(str(tmp_path / "copy"))
    assert (copy.fingerprint(), copy.labels) == (model.fingerprint(), CLASSES)
    fingerprints = {model.fingerprint()}
    for ranges in ("1", "2"):
        (tmp_path / "copy" / "ranges.json").write_text(ranges)
        save_model(model, tmp_path / "copy", quantization="ranges.json")
        fingerprints.add(load_model(str(tmp_path / "copy")).fingerprint())
    assert len(fingerprints) == 3
