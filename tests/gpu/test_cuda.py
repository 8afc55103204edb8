import numpy as np
import pytest
import torch

from calibserve.calibrators import METHODS, fit
from calibserve.models.loading.classifier import probe_images
from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def sampler(**options):
    return Sampler(load_model(), SamplerOptions(**options))


def mean_probabilities(logits):
    return logits.softmax(-1).mean(1).cpu()


@pytest.fixture(scope="module")
def pixels():
    return probe_images(load_model().preprocessing, 100)[30:]  # Not the ones that the load-time check sees.


@pytest.fixture(scope="module")
def on_cpu(pixels):
    return mean_probabilities(sampler(device="cpu", engine="eager")(pixels).logits)


def test_auto_takes_the_gpu_and_stays_near_the_cpu(pixels, on_cpu):
    chosen = sampler()
    logits = chosen(pixels).logits
    assert (logits.device.type, logits.dtype, chosen.engine_name) == ("cuda", torch.float32, "cuda-graphs")
    assert (mean_probabilities(logits) - on_cpu).abs().max() < 5e-3


def test_float32_gives_the_cpus_answer_in_every_batch(pixels, on_cpu):
    exact = sampler(precision="float32")
    for size in (1, 3, 16, 70):
        assert (mean_probabilities(exact(pixels[:size]).logits) - on_cpu[:size]).abs().max() < 1e-5


def test_an_answer_outlives_the_next_call(pixels):
    chosen = sampler()
    first = chosen(pixels[:4]).logits
    kept = first.clone()
    chosen(pixels[4:8])
    assert torch.equal(first, kept)


def test_out_of_memory_halves_the_chunks(pixels, caplog):
    expected = mean_probabilities(sampler(passes=512, precision="float32")(pixels).logits)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 300 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        answer = mean_probabilities(sampler(passes=512, precision="float32")(pixels).logits)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in caplog.text
    assert (answer - expected).abs().max() < 1e-5


def test_the_plain_path_repeats(pixels):
    model = load_model()
    model.network.blocks[1].dropout = torch.nn.AlphaDropout(0.1)
    plain = Sampler(model, SamplerOptions())
    assert plain.engine_name == "plain"
    assert torch.allclose(plain(pixels[:3]).logits[2], plain(pixels[2:3]).logits[0], atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_fitting_on_the_gpu_matches_the_cpu(method):
    random = np.random.default_rng(0)
    means = 3 * random.normal(size=(3000, 1, 20))
    labels = (np.minimum(means[:, 0], 4) * 0.7 + random.gumbel(size=(3000, 20))).argmax(1)
    logits = torch.tensor(means + random.normal(size=(3000, 8, 20)), dtype=torch.float32)
    here, there = fit(logits, labels, method), fit(logits.cuda(), labels, method)
    for approach in (1, 2, 3):
        answer = there.predict(logits.cuda(), approach)
        assert answer.probabilities.is_cuda
        assert answer.entropy_percentile.is_cuda
        assert (answer.probabilities.cpu() - here.predict(logits, approach).probabilities).abs().mean() < 1e-4
