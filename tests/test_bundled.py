"""The bundled model and its calibration, on test images that neither was fitted to."""

import numpy as np
import pytest
import torch

from calibserve.calibrators import Calibration, auroc, measure
from calibserve.models.images.pixels import to_pixels
from calibserve.models.loading.model import BUNDLED, load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler


@pytest.fixture(scope="module")
def sampler():
    return Sampler(load_model(), SamplerOptions(device="cpu"))


@pytest.fixture(scope="module")
def calibration():
    return Calibration.load(BUNDLED / "calibration.json")


def answers(calibration, samples, approach=None):
    return calibration.predict(samples.logits, approach, features=samples.features)


def share(flags):
    return flags.double().mean().item()


def test_it_is_small_and_its_calibration_is_its_own(sampler, calibration):
    assert (BUNDLED / "weights.safetensors").stat().st_size < 10**7
    assert (calibration.fingerprint, calibration.dropout_digest) == (sampler.fingerprint, sampler.dropout_digest)
    assert calibration.novelty.feature_width == sampler(sampler.probe).features.shape[1]


def test_it_flags_noise_and_flat_colours_and_sends_them_to_review(sampler, calibration):
    noise = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)
    found = answers(calibration, sampler(np.concatenate([noise, noise[:, :1, :1] * np.ones_like(noise)])))
    assert found.flagged.all()
    assert not found.accepted.any()


def test_the_plain_network_in_float32_gets_the_same_novelty_as_the_default_engine(sampler, calibration, real_images):
    files = sorted((real_images / "cifar100-test").glob("*/099.png"))[::5]
    pixels = np.stack([to_pixels(file, sampler.model.preprocessing) for file in files])
    plain = Sampler(load_model(), SamplerOptions(device="cpu", engine="plain"))
    expected, found = (answers(calibration, each(pixels)).novelty_percentile for each in (plain, sampler))
    assert torch.allclose(found, expected, atol=0.03)


def test_it_is_calibrated_and_tells_foreign_images_from_cifar(sampler, calibration, real_images):
    def read(files):
        return np.stack([to_pixels(file, sampler.model.preprocessing) for file in files])

    unseen = sorted((real_images / "cifar100-test").glob("*/0[89]?.png"))
    labels = torch.tensor([sampler.model.labels.index(file.parent.name) for file in unseen])
    cifar, svhn = sampler(read(unseen)), sampler(read(sorted((real_images / "svhn").glob("*/*.png"))[::4]))
    for approach in (1, 2, 3):
        inside, outside = answers(calibration, cifar, approach), answers(calibration, svhn, approach)
        figures = measure(inside.probabilities, labels)
        assert figures.accuracy > 0.68  # These 2,000 are harder than the rest of the test split.
        assert figures.ece <= 0.03
        assert auroc(inside.entropy, outside.entropy) >= 0.75
        assert auroc(inside.novelty_percentile, outside.novelty_percentile) >= 0.975
        assert 0.04 <= share(inside.flagged) <= 0.065
        assert share(outside.flagged) >= 0.85
    assert share(answers(calibration, sampler(read(unseen[::20]) // 5)).flagged) >= 0.8
