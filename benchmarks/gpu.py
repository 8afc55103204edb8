"""The sampler on a GPU beside a batch of L copies at the same precision, from pixels in host memory to logits."""

import copy
import sys

import torch
from harness import describe_machine, median_seconds, show
from networks import NETWORKS, with_dropout_on

from calibserve.models.images.preprocessing import Normalise
from calibserve.models.loading.classifier import probe_images
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

PASSES = 32


@torch.no_grad()
def compare(name, precision):
    model = NETWORKS[name]()
    network = with_dropout_on(copy.deepcopy(model.network))
    sampler = Sampler(model, SamplerOptions(passes=PASSES, device="cuda", precision=precision))
    dtype = getattr(torch, sampler.precision)
    normalise = Normalise(model.preprocessing).cuda()
    networks = {
        layout: copy.deepcopy(network).to("cuda", dtype, memory_format=layout)
        for layout in (torch.contiguous_format, torch.channels_last)
    }

    def copies(pixels, layout):
        images = normalise(torch.from_numpy(pixels).cuda()).to(dtype).repeat_interleave(PASSES, 0)
        networks[layout](images.contiguous(memory_format=layout))
        torch.cuda.synchronize()

    def ours(pixels):
        sampler(pixels)
        torch.cuda.synchronize()

    def race(batch):
        pixels = probe_images(model.preprocessing, batch)
        contenders = {layout: lambda layout=layout: copies(pixels, layout) for layout in networks}
        times = median_seconds({"ours": lambda: ours(pixels), **contenders}, budget=0.3)
        return times.pop("ours"), min(times.values())

    (one, their_one), (many, their_many) = race(1), race(64)
    return {
        "network": name,
        "precision": sampler.precision,
        "engine": sampler.engine_name,
        "batch 1, ms": 1e3 * one,
        "copies, ms": 1e3 * their_one,
        "×": their_one / one,
        "batch 64, images/s": 64 / many,
        "copies, images/s": 64 / their_many,
        "× ": their_many / many,
    }


if __name__ == "__main__":
    describe_machine()
    rows = [compare(name, precision) for name in sys.argv[1:] or NETWORKS for precision in ("auto", "float32")]
    show(f"L = {PASSES}; the copies run in the faster of two memory layouts", rows)
