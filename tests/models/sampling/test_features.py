import pytest
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from calibserve.models.images.preprocessing import Preprocessing
from calibserve.models.loading.classifier import Classifier
from calibserve.models.sampling.dropout import prepare_for_sampling
from calibserve.models.sampling.features import FeatureTaps

PREPROCESSING = Preprocessing(8, (0.5,) * 3, (0.25,) * 3, 8)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def body(*widths, activation=nn.ReLU):
    pairs = zip((3, *widths), widths, strict=False)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Conv2d(*pair, 3, padding=1), activation())))


def head(width, rate=0.3, inplace=False):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(rate, inplace), nn.Linear(width, 3))


class Functional(nn.Module):
    """Its first two layers share their input, and its class weights come from a layer that sees no images."""

    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 5, 1), nn.Conv2d(4, 5, 1)
        self.head, self.prototypes, self.project = nn.Linear(5, 6), nn.Parameter(torch.randn(2, 7)), nn.Linear(7, 6)

    def forward(self, x):
        x = self.stem(x)
        x = x * x.sigmoid()
        x = F.dropout((self.left(x) + self.right(x)).relu_(), 0.3, self.training).mean((2, 3))
        return self.head(x) @ self.project(self.prototypes).T


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.extra, self.head = body(4), nn.Conv2d(4, 4, 1), head(4)

    def forward(self, x):
        return self.head(self.extra(self.stem(x)) if x.max() > -1 else self.stem(x))


# Each network, with the widths of its early and last features.
NETWORKS = {
    "deep": (lambda: nn.Sequential(body(4, 5, 6, 7, 8, 9), head(9)), 2 * (4 + 5 + 6 + 7), 9),
    "in place": (lambda: nn.Sequential(body(4, 5, activation=lambda: nn.ReLU(True)), head(5, inplace=True)), 2 * 4, 5),
    "dropout at once": (lambda: nn.Sequential(nn.Dropout(0.1), body(4, 5, 6), head(6)), 2 * (4 + 5), 6),
    "dropout after one layer": (lambda: nn.Sequential(body(3), nn.Dropout(), body(5, 6), head(6)), 2 * 3, 6),
    "dropout at rate zero": (lambda: nn.Sequential(nn.Dropout(0), body(4, 5, 6), head(6)), 2 * (4 + 5), 6),
    "wide": (lambda: nn.Sequential(body(200, 40), nn.Flatten(), nn.Dropout(), nn.Linear(2560, 3)), 2 * 128, 2048),
    "functional": (Functional, 2 * 4, 5),
    "perceptron": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 9), nn.Dropout(), nn.Linear(9, 3)), 2 * 3, 9),
    "transformer": (lambda: VisionTransformer(8, 4, 3, 3, "token", 8, 1, 2, drop_rate=0.1), 2 * (8 + 8 + 8 + 32), 8),
    "scripted body": (lambda: nn.Sequential(torch.jit.script(body(4, 5)), head(5)), 2 * 3, 5),
    "scripted": (lambda: torch.jit.script(nn.Sequential(body(4, 5), head(5))), 2 * 3, 3),
}


def tapped(build, no_dropout=False):
    torch.manual_seed(0)
    classifier = Classifier(build(), PREPROCESSING)
    prepare_for_sampling(classifier, None, no_dropout)
    return FeatureTaps(classifier).requires_grad_(False)


@pytest.mark.parametrize("kind", NETWORKS)
def test_any_network_gives_features_and_keeps_its_logits(kind):
    build, early_width, last_width = NETWORKS[kind]
    with_dropout, taps = tapped(build), tapped(build, no_dropout=True)
    pixels = taps.classifier.probe(5)
    logits, early, last = taps(pixels)
    assert torch.equal(logits, taps.classifier(pixels))
    assert (early.shape, last.shape, taps.early_width) == ((5, early_width), (5, last_width), early_width)
    assert min(early.std(0).max(), last.std(0).max()) > 0
    assert (with_dropout.early, with_dropout.last) == (taps.early, taps.last)


@pytest.mark.parametrize("kind", ["deep", "in place"])
def test_features_are_channel_moments_and_the_heads_input_before_its_dropout(kind):
    taps = tapped(NETWORKS[kind][0])
    pixels, (layers, _) = taps.classifier.probe(4), taps.classifier.network
    first, images = layers[:2], taps.classifier.normalise(pixels)
    _, early, last = taps(pixels)
    assert torch.allclose(early[:, :4], first(images).mean((2, 3)), atol=1e-6)
    assert torch.allclose(early[:, 4:8], first(images).std((2, 3), correction=0), atol=1e-6)
    assert torch.allclose(last, layers(images).mean((2, 3)), atol=1e-6)


@pytest.mark.parametrize("kind", ["in place", "transformer"])
def test_the_exported_graph_gives_the_same_features(kind):
    taps = tapped(NETWORKS[kind][0])
    exported = torch.export.export(taps, (taps.classifier.probe(3),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    pixels = taps.classifier.probe(6)
    for found, expected in zip(exported.module()(pixels)[1:], taps(pixels)[1:], strict=True):
        assert torch.allclose(found, expected, atol=1e-5)


def test_a_layer_that_an_image_skips_reads_as_zeros():
    taps = tapped(Branching)
    _, early, last = taps(torch.zeros(2, 8, 8, 3, dtype=torch.uint8))
    assert torch.equal(early, torch.zeros(2, taps.early_width))
    assert last.abs().max() > 0
