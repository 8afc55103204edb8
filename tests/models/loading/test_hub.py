"""Models from timm and transformers. Small ones are saved here; real ones are downloaded."""

import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

from calibserve.models.errors import ModelError
from calibserve.models.images.pixels import to_pixels
from calibserve.models.images.preprocessing import Normalise
from calibserve.models.loading.classifier import Classifier
from calibserve.models.loading.model import load_model
from calibserve.models.loading.saving import save_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler
from support.data import picture

PICTURES = [picture(size=size) for size in [(500, 375), (231, 640), (64, 64), (41, 30)]]
downloads = pytest.mark.skipif(
    not os.environ.get("CALIBSERVE_TEST_ALL"), reason="downloads a model; set CALIBSERVE_TEST_ALL=1"
)


def prepared(model, image):
    return Normalise(model.preprocessing)(torch.tensor(to_pixels(image, model.preprocessing))[None])[0]


def assert_saves(model, folder):
    save_model(model, folder)
    copy = load_model(str(folder))
    assert (copy.fingerprint(), copy.labels) == (model.fingerprint(), model.labels)


def timm_folder(folder, classes=3, label_names=None, **preprocessing):
    import timm

    network = timm.create_model("test_resnet", num_classes=classes)
    timm.models.save_for_hf(network, str(folder), model_config={"label_names": label_names}, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"] |= {"input_size": [3, 32, 32], **preprocessing}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def assert_prepares_as_timm(model):
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    for image in PICTURES:
        torch.testing.assert_close(prepared(model, image), transform(image))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "crop_pct"), [((32, 32), 0.875), ((32, 32), 1.15), ((24, 40), 0.9), ((40, 24), 1.2)])
def test_timms_preprocessing_is_reproduced(tmp_path, size, crop_pct, crop_mode):
    model = load_model(timm_folder(tmp_path, input_size=[3, *size], crop_pct=crop_pct, crop_mode=crop_mode))
    assert_prepares_as_timm(model)
    assert_saves(model, tmp_path / "copy")


@pytest.mark.parametrize("names", [["a", "b", "c"], {2: "c", 0: "a", 1: "b"}, {"b": 1, "c": 2, "a": 0}])
def test_timms_labels_in_a_list_or_a_dictionary(tmp_path, names):
    assert load_model(timm_folder(tmp_path, label_names=names)).labels == ("a", "b", "c")


def test_a_timm_backbone_is_refused(tmp_path):
    with pytest.raises(ModelError, match="num_classes=0"):
        load_model(timm_folder(tmp_path, classes=0))


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def vit_folder(transformers, folder, processor=None, kind="ViTForImageClassification", **settings):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, id2label={0: "cat", 1: "dog", 2: "gnu"}, **sizes, **settings)
    getattr(transformers, kind)(config).save_pretrained(folder)
    (processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})).save_pretrained(folder)
    return str(folder)


SQUARE = {"height": 32, "width": 32}
PROCESSORS = {
    "ViT": {"size": SQUARE, "do_normalize": False},
    "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    "DeiT": {"size": {"height": 39, "width": 39}, "crop_size": SQUARE},
    "Levit": {"size": {"shortest_edge": 32}, "crop_size": SQUARE},
    "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": SQUARE},
}


@pytest.mark.parametrize("family", PROCESSORS)
def test_each_familys_image_processor_is_reproduced(transformers, tmp_path, family):
    processor = getattr(transformers, f"{family}ImageProcessor")(**PROCESSORS[family])
    model = load_model(vit_folder(transformers, tmp_path, processor))
    for image in PICTURES:
        difference = prepared(model, image) - processor(image, return_tensors="pt").pixel_values[0]
        assert difference.abs().max() * 255 * min(model.preprocessing.std) < 2.01
    assert model.labels == ("cat", "dog", "gnu")
    assert_saves(model, tmp_path / "copy")


def test_a_transformers_models_own_dropout_is_sampled(transformers, tmp_path):
    model = load_model(vit_folder(transformers, tmp_path, hidden_dropout_prob=0.1))
    sampler = Sampler(model, SamplerOptions(device="cpu", engine="eager"))
    assert ([site.draw.rate for site in sampler.sites], sampler.plain_because) == ([0.1] * 3, None)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kind": "ViTModel"}, "no weights for classifier"),
        ({"problem_type": "multi_label_classification"}, "one class"),
    ],
)
def test_a_transformers_model_that_is_no_classifier_is_refused(transformers, tmp_path, settings, cause):
    with pytest.raises(ModelError, match=cause):
        load_model(vit_folder(transformers, tmp_path, **settings))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    monkeypatch.setattr("calibserve.models.loading.from_transformers.find_spec", lambda _: None)
    with pytest.raises(ModelError, match="pip install transformers"):
        load_model(str(tmp_path))


@downloads
def test_a_timm_model_from_the_hub():
    model = load_model("timm/resnet18.a1_in1k")
    assert_prepares_as_timm(model)
    assert model.labels[1] == "goldfish, Carassius auratus"
    assert model.fingerprint() == "1e67778cd4ad5c265ff55e52fab052af"  # Users' stored calibrations are tied to it.
    assert Sampler(model, SamplerOptions(add_dropout="head:0.2", device="cpu", engine="eager")).plain_because is None


@downloads
@torch.no_grad()
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_transformers_model_from_the_hub_agrees_with_transformers(transformers, test_data, name):
    photos = [Image.open(file).convert("RGB") for file in sorted(test_data.glob("photos/*/*"))[::60]]
    model = load_model(name)
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    pixels = torch.from_numpy(np.stack([to_pixels(photo, model.preprocessing) for photo in photos]))
    ours, theirs = Classifier(model.network, model.preprocessing)(pixels), model.network(**inputs).logits
    torch.testing.assert_close(ours.softmax(1), theirs.softmax(1), atol=0.02, rtol=0)
    assert [model.labels[top] for top in ours.argmax(1)] == [
        model.network.config.id2label[int(top)] for top in theirs.argmax(1)
    ]
