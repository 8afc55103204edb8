"""Dropout networks for 32×32 input: the bundled model's, and the five of the paper with its dropout placement.

Each factory takes the number of classes and the dropout rate. timm and torchvision take seconds to import, so only the
factories that need them do.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor, nn


def small(classes: int, dropout: float = 0.2) -> nn.Module:
    """A deep stem, which runs once an image, and then three residual blocks with dropout, which run once a pass."""
    stem = nn.Sequential(
        *(_conv(3, 48), nn.ReLU(), _conv(48, 96), nn.ReLU(), nn.MaxPool2d(2)),
        *(_conv(96, 128), nn.ReLU(), _conv(128, 128), nn.ReLU(), nn.MaxPool2d(2)),
    )
    blocks = nn.Sequential(_Block(128, 192, 2, dropout), _Block(192, 192, 1, dropout), _Block(192, 192, 1, dropout))
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(192, classes))
    return nn.Sequential(OrderedDict(stem=stem, blocks=blocks, head=head))


def resnet152(classes: int, dropout: float = 0.5, layers: Sequence[int] = (3, 8, 36, 3)) -> nn.Module:
    """Dropout in every bottleneck, before its last 1×1 convolution."""
    return _bottleneck_resnet("resnet152", classes, dropout, layers)


def seresnet152(classes: int, dropout: float = 0.5, layers: Sequence[int] = (3, 8, 36, 3)) -> nn.Module:
    """As `resnet152`, with squeeze and excitation."""
    return _bottleneck_resnet("seresnet152", classes, dropout, layers)


def densenet161(classes: int, dropout: float = 0.5, layers: Sequence[int] = (6, 12, 36, 24)) -> nn.Module:
    """Dropout in every bottleneck, before its 3×3 convolution."""
    from torchvision.models import DenseNet

    network = DenseNet(growth_rate=48, block_config=tuple(layers), num_init_features=96, num_classes=classes)
    network.features.conv0 = nn.Conv2d(3, 96, 3, padding=1, bias=False)
    network.features.pool0 = nn.Identity()
    for layer in [module for module in network.modules() if hasattr(module, "relu2")]:
        layer.relu2 = nn.Sequential(layer.relu2, nn.Dropout(dropout))
    return cast(nn.Module, network)


def xception(classes: int, dropout: float = 0.5) -> nn.Module:
    """Dropout once, before the exit flow's last separable convolution."""
    network = _timm("legacy_xception", num_classes=classes)
    _keep_resolution(network.conv1, network.conv2, network.block3.rep[-1], network.block3.skip)
    network.act3 = nn.Sequential(network.act3, nn.Dropout(dropout))
    return cast(nn.Module, network)


def inception_resnet_v2(classes: int, dropout: float = 0.2) -> nn.Module:
    """Dropout once, between pooling and the classifier, where a unit is a whole channel."""
    network = _timm("inception_resnet_v2", num_classes=classes, drop_rate=dropout)
    _keep_resolution(network.conv2d_1a.conv, network.conv2d_2a.conv, network.conv2d_4a.conv)
    network.maxpool_3a = network.maxpool_5a = nn.Identity()
    return cast(nn.Module, network)


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    factory.__name__: factory for factory in (small, resnet152, seresnet152, densenet161, xception, inception_resnet_v2)
}


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.first = _conv(inputs, outputs, stride=stride)
        self.dropout = nn.Dropout(dropout)
        self.second = _conv(outputs, outputs)
        self.shortcut = nn.Identity() if stride == 1 else _conv(inputs, outputs, kernel=1, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        summed: Tensor = self.second(self.dropout(self.first(x).relu())) + self.shortcut(x)
        return summed.relu()


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def _bottleneck_resnet(name: str, classes: int, dropout: float, layers: Sequence[int]) -> nn.Module:
    network = _timm(name, num_classes=classes, layers=tuple(layers), zero_init_last=False)
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    for block in [module for module in network.modules() if hasattr(module, "conv3")]:
        block.act2 = nn.Sequential(block.act2, nn.Dropout(dropout))
    return cast(nn.Module, network)


def _timm(name: str, **arguments: Any) -> Any:
    import timm

    return timm.create_model(name, **arguments)


def _keep_resolution(*layers: Any) -> None:
    """Give these layers a stride of 1. They were made to shrink large images, and ours are small."""
    for layer in layers:
        kernel = layer.kernel_size if isinstance(layer.kernel_size, int) else layer.kernel_size[0]
        layer.stride, layer.padding = (1, 1), (kernel // 2, kernel // 2)
