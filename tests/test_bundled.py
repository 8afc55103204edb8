"""The bundled model and its calibration, on test images that neither was fitted to."""

import numpy as np
import pytest
import torch

from calibserve.calibrators import Calibration, auroc, measure
from calibserve.models.images.folders import read_image
from calibserve.models.loading.model import BUNDLED, load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler


@pytest.fixture(scope="module")
def sampler():
    return Sampler(load_model(), SamplerOptions(device="cpu"))


def test_it_is_small_and_its_calibration_is_its_own(sampler):
    assert (BUNDLED / "weights.safetensors").stat().st_size < 10**7
    assert Calibration.load(BUNDLED / "calibration.json").fingerprint == sampler.fingerprint


def test_it_is_calibrated_and_tells_svhn_from_cifar(sampler, real_images):
    def logits(files):
        return sampler(np.stack([read_image(file, sampler.model.preprocessing) for file in files])).logits

    unseen = sorted((real_images / "cifar100-test").glob("*/0[89]?.png"))
    labels = torch.tensor([sampler.model.labels.index(file.parent.name) for file in unseen])
    cifar, svhn = logits(unseen), logits(sorted((real_images / "svhn").glob("*/*.png"))[::4])
    calibration = Calibration.load(BUNDLED / "calibration.json")
    for approach in (1, 2, 3):
        inside, outside = calibration.predict(cifar, approach), calibration.predict(svhn, approach)
        figures = measure(inside.probabilities, labels)
        assert figures.accuracy > 0.68  # These 2,000 are harder than the rest of the test split.
        assert figures.ece <= 0.03
        assert auroc(inside.entropy, outside.entropy) >= 0.75
