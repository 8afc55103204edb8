"""The sampler on the CPU beside a plain loop, torch-uncertainty's batch of L copies and baal's cached loop."""

import copy
import itertools
import sys
import timeit
from functools import partial

import torch
from baal.bayesian import caching_utils, dropout
from baal.modelwrapper import ModelWrapper, TrainingArgs
from harness import describe_machine, median_seconds, show
from networks import NETWORKS, with_dropout_on
from torch.utils.flop_counter import FlopCounterMode
from torch_uncertainty.methods import mc_dropout

from calibserve.models.engines.onnx_runtime import _session
from calibserve.models.hardware import usable_threads
from calibserve.models.images.preprocessing import Normalise
from calibserve.models.loading.classifier import probe_images
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

PASSES = 32


def peers(network):
    loop = with_dropout_on(copy.deepcopy(network))
    copies = mc_dropout(copy.deepcopy(network), PASSES).eval()
    cached = caching_utils.patch_module(dropout.patch_module(copy.deepcopy(network))).eval()
    baal = ModelWrapper(cached, TrainingArgs(use_cuda=False, replicate_in_memory=False))
    return {
        "loop": lambda images: torch.stack([loop(images) for _ in range(PASSES)], 1),
        "torch-uncertainty": copies,
        "baal": lambda images: baal.predict_on_batch(images, PASSES),
    }


def matrix_product_peak():
    """The better of torch's and ONNX Runtime's, since torch's BLAS may not use all of a processor's instructions."""
    layer, matrix = torch.nn.Linear(2048, 2048, bias=False).requires_grad_(False), torch.randn(2048, 2048)
    converted = _session(layer, [matrix], [], 1, usable_threads())
    return (
        2 * 2048**3 / min(min(timeit.repeat(partial(run, matrix), number=1, repeat=100)) for run in (layer, converted))
    )


@torch.no_grad()
def compare(name, peak):
    model = NETWORKS[name]()
    theirs, normalise = peers(model.network.eval()), Normalise(model.preprocessing)
    sampler = Sampler(model, SamplerOptions(passes=PASSES, device="cpu"))
    eager = Sampler(NETWORKS[name](), SamplerOptions(passes=PASSES, device="cpu", engine="eager"))
    with FlopCounterMode(display=False) as counter:
        eager(eager.probe)
    for batch in (1, 16):
        # baal's cache outlives a call, so the input changes every time.
        inputs = probe_images(model.preprocessing, 2 * batch).reshape(2, batch, *model.preprocessing.shape)

        def timed(run, inputs=inputs):
            turns = itertools.cycle(inputs)
            return lambda: run(next(turns))

        contenders = {
            peer: timed(lambda pixels, run=run: run(normalise(torch.from_numpy(pixels)).contiguous()))
            for peer, run in theirs.items()
        }
        times = median_seconds({"calibserve": timed(sampler), **contenders}, budget=1.5, least=3 if batch == 1 else 2)
        ours = times["calibserve"]
        yield {
            "network": name,
            "batch": batch,
            **{f"{peer}, ms": 1e3 * seconds for peer, seconds in times.items()},
            "× best": min(times[peer] for peer in theirs) / ours,
            "engine": sampler.engine_name,
            "% of peak": 100 * batch * counter.get_total_flops() / ours / peak,
        }


if __name__ == "__main__":
    describe_machine()
    peak = matrix_product_peak()
    rows = [row for name in sys.argv[1:] or NETWORKS for row in compare(name, peak)]
    show(f"L = {PASSES}, float32. Matrix products peak at {peak / 1e9:.0f} GFLOP/s.", rows)
