"""How far the bundled model's mean probabilities move with the seed, under our masks and under torch's own dropout."""

import numpy as np
import torch
from harness import describe_machine, real_images, show
from networks import with_dropout_on

from calibserve.models.images.pixels import to_pixels
from calibserve.models.loading.classifier import Classifier
from calibserve.models.loading.model import load_model
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

PASSES = (8, 16, 32, 64, 128)
SEEDS = 10
SINGLE_PASSES = 200


def squared_error(estimates):
    """Both kinds of mask are unbiased, so an estimate's mean squared error is its variance."""
    return torch.stack(estimates).var(0).sum(-1).mean().item()


def stratified(pixels, passes, seed):
    sampler = Sampler(load_model(), SamplerOptions(passes=passes, seed=seed, engine="eager", precision="float32"))
    return sampler(pixels).logits.softmax(-1).mean(1)


@torch.no_grad()
def rows():
    model = load_model()
    files = sorted((real_images() / "cifar100-test").glob("*/099.png"))
    pixels = np.stack([to_pixels(file, model.preprocessing) for file in files])
    plain = Classifier(with_dropout_on(model.network), model.preprocessing)
    torch.manual_seed(0)
    one_pass = squared_error([plain(torch.from_numpy(pixels)).softmax(-1) for _ in range(SINGLE_PASSES)])
    for passes in PASSES:
        estimates = [stratified(pixels, passes, seed) for seed in range(SEEDS)]
        ours = squared_error(estimates)
        yield {
            "L": passes,
            "squared error": ours,
            "independent masks": one_pass / passes,
            "×": one_pass / passes / ours,
            "worth L =": round(one_pass / ours),
            "s.d. of confidence": torch.stack(estimates).amax(-1).var(0).mean().sqrt().item(),
        }


if __name__ == "__main__":
    describe_machine()
    show(f"100 CIFAR-100 test images, {SEEDS} seeds; errors are summed over classes", list(rows()))
