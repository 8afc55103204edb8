"""The sampler on the CPU, by default and in int8, beside the best of three peers and beside one ordinary pass.

The peers are a plain loop, torch-uncertainty's batch of L copies, and baal's cached loop.
"""

import copy
import itertools
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from baal.bayesian import caching_utils, dropout
from baal.modelwrapper import ModelWrapper, TrainingArgs
from harness import describe_machine, median_seconds, show
from networks import NETWORKS, with_dropout_on
from torch_uncertainty.methods import mc_dropout

from calibserve.models.images.preprocessing import Normalise
from calibserve.models.loading.classifier import probe_images
from calibserve.models.quantization.statistics import write_quantization
from calibserve.models.quantization.tuning import measure_inputs
from calibserve.models.sampling.graph_export import export_graph
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

PASSES = 32
# By batch size, the rounds in which the peers race. The winner then takes turns with us, for one round more.
ROUNDS = {1: 3, 16: 1}
OPTIONS = SamplerOptions(passes=PASSES, device="cpu")


def peers(network):
    loop = with_dropout_on(copy.deepcopy(network))
    cached = caching_utils.patch_module(dropout.patch_module(copy.deepcopy(network))).eval()
    baal = ModelWrapper(cached, TrainingArgs(use_cuda=False, replicate_in_memory=False))
    return {
        "baal": lambda images: baal.predict_on_batch(images, PASSES),
        "loop": lambda images: torch.stack([loop(images) for _ in range(PASSES)], 1),
        "torch-uncertainty": mc_dropout(copy.deepcopy(network), PASSES).eval(),
    }


def in_int8(name, sampler):
    """The network with every layer in int8. Speed does not depend on the images that it is tuned on."""
    pixels = torch.from_numpy(probe_images(sampler.model.preprocessing, 8))
    with TemporaryDirectory() as folder:
        file = Path(folder) / "int8.json"
        write_quantization(measure_inputs(export_graph(sampler.network), pixels), file)
        return Sampler(replace(NETWORKS[name](), quantization=file), OPTIONS)


def fastest(contenders, rounds):
    """The name of the contender with the best time. A run is stopped once it has lost, since some take very long."""

    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    winner, best = None, 0.0
    for name, run in [*contenders.items()] * rounds:
        with suppress(TimeoutError):
            start = time.perf_counter()
            signal.setitimer(signal.ITIMER_REAL, best)
            run()
            signal.setitimer(signal.ITIMER_REAL, 0)
            winner, best = name, time.perf_counter() - start
    return winner


@torch.no_grad()
def compare(name):
    model = NETWORKS[name]()
    one_pass, normalise = copy.deepcopy(model.network).eval(), Normalise(model.preprocessing)
    in_float32 = peers(one_pass)
    in_autocast = {peer: torch.autocast("cpu", torch.bfloat16)(run) for peer, run in peers(one_pass).items()}
    default = Sampler(model, OPTIONS)
    int8 = in_int8(name, default)

    for batch, rounds in ROUNDS.items():
        inputs = probe_images(model.preprocessing, 2 * batch).reshape(2, batch, *model.preprocessing.shape)

        def on_pixels(run, inputs=inputs):
            turns = itertools.cycle(inputs)  # baal's cache outlives a call, so the input changes every time.
            return lambda: run(next(turns))

        def on_tensors(run):
            return on_pixels(lambda pixels: run(normalise(torch.from_numpy(pixels)).contiguous()))

        contenders = {"default": on_pixels(default), "int8": on_pixels(int8), "one pass": on_tensors(one_pass)}
        winners = {}
        for kind, rivals in (("peer", in_float32), ("autocast peer", in_autocast)):
            runs = {peer: on_tensors(run) for peer, run in rivals.items()}
            winners[kind] = fastest(runs, rounds)
            contenders[kind] = runs[winners[kind]]
        times = median_seconds(contenders, budget=0.6, least=rounds + 1)
        case = {"network": name, "batch": batch}
        milliseconds = {kind: 1e3 * seconds for kind, seconds in times.items()}
        ratios = {}
        for ours in ("default", "int8"):
            ratios |= {f"{kind} / {ours}": times[kind] / times[ours] for kind in winners}
            ratios[f"{ours} / one pass"] = times[ours] / times["one pass"]
        facts = {"precisions": f"{default.precision}, {int8.precision}", "best peers": ", ".join(winners.values())}
        yield case | milliseconds | facts, case | ratios


if __name__ == "__main__":
    describe_machine()
    milliseconds, ratios = zip(*(rows for name in sys.argv[1:] or NETWORKS for rows in compare(name)), strict=True)
    show(f"Median milliseconds for {PASSES} passes; the peer and the one pass are in float32", milliseconds)
    show("Ratios of those times", ratios)
