"""The networks that are timed. Only the bundled one is trained; speed does not depend on the weights."""

import timm
import torch
from torch import nn

from calibserve.models import architectures
from calibserve.models.images.preprocessing import Preprocessing
from calibserve.models.loading.model import Model, load_model, numbered


def cifar_resnet10():
    """A conventional layout, with a one-layer stem, so that almost nothing is shared between passes."""
    network = timm.create_model(
        "resnet18", num_classes=100, layers=(1, 1, 1, 1), channels=(32, 64, 128, 256), zero_init_last=False
    )
    network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    for block in [module for module in network.modules() if hasattr(module, "conv2")]:
        block.act1 = nn.Sequential(block.act1, nn.Dropout(0.2))
    return network


def resnet18_head():
    network = timm.create_model("resnet18", zero_init_last=False)
    network.fc = nn.Sequential(nn.Dropout(0.2), network.fc)
    return network


def untrained(name, build, size=32, classes=100):
    def make():
        torch.manual_seed(0)
        network = build()
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        with torch.no_grad():  # Gives BatchNorm real statistics, so that activations have a trained network's scale.
            network.train()(torch.randn(16, 3, size, size))
        return Model(name, network.eval(), Preprocessing(size, (0.5,) * 3, (0.25,) * 3, size), numbered(classes))

    return make


NETWORKS = {
    "bundled": load_model,
    "cifar-resnet10": untrained("cifar-resnet10", cifar_resnet10),
    "cifar-resnet50": untrained("cifar-resnet50", lambda: architectures.resnet152(100, layers=(3, 4, 6, 3))),
    "resnet18-224-head": untrained("resnet18-224-head", resnet18_head, 224, 1000),
    "xception": untrained("xception", lambda: architectures.xception(100)),
}


def with_dropout_on(network):
    for module in network.eval().modules():
        if isinstance(module, nn.Dropout):
            module.train()
    return network
