from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from calibserve.calibrators import METHODS, fit
from calibserve.models.engines.cuda_graphs import CudaGraphs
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
    return probe_images(load_model().preprocessing, 134)[64:]  # The check at load sees the first 64.


@pytest.fixture(scope="module")
def on_cpu(pixels):
    return mean_probabilities(sampler(device="cpu", engine="eager")(pixels).logits)


def test_auto_takes_the_gpu_and_stays_near_the_cpu(pixels, on_cpu):
    chosen = sampler()
    logits = chosen(pixels).logits
    assert (logits.device.type, logits.dtype, chosen.engine_name) == ("cuda", torch.float32, "cuda-graphs")
    assert chosen.precision == "float16"
    assert (mean_probabilities(logits) - on_cpu).abs().max() < 5e-3


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_no_candidate_is_turned_down(precision, caplog):
    """Both the fused and the unfused graphs must be right, though only the faster is used."""
    sampler(precision=precision)
    assert "not using" not in caplog.text


def test_a_failed_capture_leaves_the_stream_as_it_was(pixels):
    staged = sampler(engine="eager")._chosen.engine

    def synchronising(images):
        images.sum().item()  # Not allowed during a capture.
        return staged.shared(images)

    before = torch.cuda.current_stream()
    with pytest.raises(RuntimeError), torch.no_grad():
        CudaGraphs(replace(staged, shared=synchronising), torch.from_numpy(pixels[:1]))
    assert torch.cuda.current_stream() == before


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_gpu_serves_from_another_thread(pixels, on_cpu):
    second = sampler(device="cuda:1", precision="float32")
    with ThreadPoolExecutor(1) as pool:
        logits = pool.submit(second, pixels).result().logits
        assert pool.submit(torch.cuda.current_device).result() == 1
    torch.cuda.set_device(0)
    assert (logits.device.index, second.engine_name) == (1, "cuda-graphs")
    assert (mean_probabilities(logits) - on_cpu).abs().max() < 1e-5


def test_float32_gives_the_cpus_answer_in_every_batch(pixels, on_cpu):
    exact = sampler(precision="float32")
    assert exact.engine_name == "cuda-graphs"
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
        squeezed = sampler(passes=512, precision="float32")
        answer = mean_probabilities(squeezed(pixels).logits)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in caplog.text
    assert squeezed.engine_name == "cuda-graphs"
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
