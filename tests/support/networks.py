"""A small network to sample in the test's own process."""

import torch
import torch.nn.functional as F
from torch import nn

from calibserve.models.images.preprocessing import Preprocessing
from calibserve.models.loading.classifier import probe_images
from calibserve.models.loading.model import Model, numbered
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

PREPROCESSING = Preprocessing(8, (0.5,) * 3, (0.25,) * 3, 8)
PIXELS = probe_images(PREPROCESSING, 9)[3:]


class Net(nn.Module):
    """A residual block whose middle is `middle(self, x)`."""

    def __init__(self, middle, last=lambda logits: logits, module=None):
        super().__init__()
        torch.manual_seed(0)
        self.middle, self.last, self.module = middle, last, module
        self.stem, self.conv, self.norm = (
            nn.Conv2d(3, 4, 3, padding=1),
            nn.Conv2d(4, 4, 3, padding=1),
            nn.BatchNorm2d(4),
        )
        self.head = nn.Linear(256, 6)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        out = self.norm(self.conv(self.middle(self, x.relu())))
        out += x
        return self.last(self.head(F.relu(out, inplace=True).view(x.size(0), -1)))


def with_module(module, **options):
    return Net(lambda net, x: net.module(x), module=module, **options)


def sample(network, quantization=None, expected_images=None, **options):
    options = {"passes": 7, "device": "cpu", "engine": "eager", "precision": "float32"} | options
    model = Model("net", network, PREPROCESSING, numbered(6), quantization=quantization)
    return Sampler(model, SamplerOptions(**options), expected_images)
