import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torchvision.ops import StochasticDepth, stochastic_depth

from calibserve.models.errors import ModelError
from calibserve.models.images.preprocessing import Preprocessing
from calibserve.models.loading.classifier import Classifier
from calibserve.models.sampling.dropout import prepare_for_sampling
from calibserve.models.sampling.masking import Masking

PREPROCESSING = Preprocessing(2, (0.5,) * 3, (0.25,) * 3, 2)


class Net(nn.Module):
    def __init__(self, forward, extra=None):
        super().__init__()
        torch.manual_seed(0)
        self.run, self.extra = forward, extra
        self.drop, self.fc, self.aux = nn.Dropout(0.3), nn.Linear(12, 4), nn.Linear(12, 4)

    def forward(self, x):
        return self.run(self, x.flatten(1))


class GaussianNoise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


def beside_dropout(extra):
    return Net(lambda net, x: net.fc(net.drop(x + net.extra(x))), extra)


def auxiliary_first(net, x):
    x = net.drop(x + net.extra(x))
    return (net.aux(x), net.fc(x)) if net.training else net.fc(x)


ONLY_DROPOUT = {
    "stochastic depth": lambda: beside_dropout(StochasticDepth(0.5, "row")),
    "stochastic depth by batch": lambda: beside_dropout(StochasticDepth(0.5, "batch")),
    "functional stochastic depth": lambda: Net(
        lambda net, x: net.fc(net.drop(x + stochastic_depth(x, 0.5, "row", net.training)))
    ),
    "a random activation": lambda: beside_dropout(nn.RReLU()),
    "added noise": lambda: beside_dropout(GaussianNoise()),
    "weights that training updates": lambda: beside_dropout(spectral_norm(nn.Linear(12, 12), n_power_iterations=1)),
    "an auxiliary head": lambda: Net(auxiliary_first, nn.Identity()),
    "an auxiliary head and stochastic depth": lambda: Net(auxiliary_first, StochasticDepth(0.1, "row")),
    "a need for labels": lambda: Net(lambda net, x: net.labels if net.training else net.fc(net.drop(x))),
    "a softmax only in eval mode": lambda: Net(
        lambda net, x: net.fc(net.drop(x)) if net.training else net.fc(net.drop(x)).softmax(1)
    ),
    "dropout behind an if, and stochastic depth": lambda: Net(
        lambda net, x: net.fc(net.drop(net.extra(x)) if net.training else x), StochasticDepth(0.5, "row")
    ),
}


@torch.no_grad()
@pytest.mark.parametrize("kind", ONLY_DROPOUT)
def test_nothing_but_dropout_is_switched_on(kind):
    classifier = Classifier(ONLY_DROPOUT[kind](), PREPROCESSING).eval()
    classifier.adapt()
    pixels = classifier.probe(8)
    expected = classifier(pixels)
    sites = prepare_for_sampling(classifier, None, no_dropout=False)
    assert [(site.module, site.draw.rate) for site in sites] == [("drop", 0.3)]
    with Masking(8, lambda *_: None):
        assert torch.equal(classifier(pixels), expected)
    assert not torch.equal(classifier(pixels), expected)


def test_attention_dropout_is_dropout():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.2, batch_first=True)
    network = Net(lambda net, x: net.fc(net.extra(x.view(-1, 3, 4)).flatten(1)), layer)
    sites = prepare_for_sampling(Classifier(network, PREPROCESSING), None, no_dropout=False)
    assert [site.module for site in sites] == [
        f"extra.{name}" for name in ("self_attn", "dropout1", "dropout", "dropout2")
    ]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda net, x: net.fc(x + net.extra(x)), "has no dropout"),
        (lambda net, x: (net.aux if net.training else net.fc)(F.dropout(net.extra(x), 0.3, net.training)), "changes"),
        (lambda net, x: (net.aux if net.training else net.fc)(F.alpha_dropout(x, 0.3, net.training)), "changes"),
        (lambda net, x: net.fc(F.dropout(stochastic_depth(x, 0.5, "row", net.training), 0.3, net.training)), "changes"),
    ],
)
def test_dropout_that_cannot_be_had_alone_is_refused(forward, cause):
    with pytest.raises(ModelError, match=cause):
        prepare_for_sampling(Classifier(Net(forward, StochasticDepth(0.5, "row")), PREPROCESSING), None, False)
