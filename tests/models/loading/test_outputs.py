from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from calibserve.models.errors import ModelError
from calibserve.models.images.preprocessing import Preprocessing
from calibserve.models.loading.classifier import Classifier, probe_images
from calibserve.models.loading.inspection import inspect_network
from calibserve.models.loading.model import Model, numbered
from calibserve.models.sampling.options import SamplerOptions
from calibserve.models.sampling.sampler import Sampler

PREPROCESSING = Preprocessing(2, (0.5,) * 3, (0.25,) * 3, 2)
PIXELS = probe_images(PREPROCESSING, 2)
Named = namedtuple("Named", "features logits")


class Net(nn.Module):
    """Returns `ending(self, features, logits)`."""

    def __init__(self, ending, classes=4, features=8):
        super().__init__()
        torch.manual_seed(0)
        self.ending = ending
        self.body, self.embed, self.fc = nn.Linear(12, features), nn.Linear(features, 16), nn.Linear(features, classes)

    def forward(self, x):
        features = F.dropout(self.body(x.flatten(1)), 0.2, self.training)
        return self.ending(self, features, self.fc(features))


def sampled(network, card=(), **options):
    classes, _ = inspect_network(network, PREPROCESSING, *card)
    options = SamplerOptions(**{"device": "cpu", "engine": "plain", "passes": 3} | options)
    sampler = Sampler(Model("net", network, PREPROCESSING, numbered(classes)), options)
    assert sampler.engine_name == options.engine
    return torch.cat([sampler(PIXELS).logits, sampler(PIXELS[:1]).logits])


ENDINGS = {
    "logits, features": lambda net, h, z: (z, h),
    "logits, embedding": lambda net, h, z: [z, net.embed(h)],
    "logits, confidence": lambda net, h, z: (z, z.softmax(1).amax(1)),
    "class, logits": lambda net, h, z: (z.argmax(1), z),
    "no loss, logits": lambda net, h, z: (None, z),
    "feature maps, logits": lambda net, h, z: ([h, h], h.view(-1, 2, 2, 2), z),
    "named tuple": lambda net, h, z: Named(h, z),
    "other names": lambda net, h, z: {"out": z, "features": h},
    "unflattened": lambda net, h, z: z[:, :, None, None],
    "squeezed": lambda net, h, z: z[:, :, None, None].squeeze(),
    "squeezed midway": lambda net, h, z: net.fc(torch.squeeze(h[:, :, None])).softmax(1),
}
DOUBTFUL = {
    "features, logits": lambda net, h, z: (h, z),
    "normalised features, logits": lambda net, h, z: (F.normalize(h.detach()), z),
    "embedding, logits": lambda net, h, z: (net.embed(h), z),
    "confidence, logits": lambda net, h, z: (z.softmax(1).amax(1), z),
}


@pytest.mark.parametrize("no_dropout", [False, True])
@pytest.mark.parametrize("kind", ENDINGS)
def test_the_logits_are_found(kind, no_dropout):
    expected = sampled(Net(lambda net, h, z: z), no_dropout=no_dropout)
    torch.testing.assert_close(sampled(Net(ENDINGS[kind]), no_dropout=no_dropout), expected)


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_where_the_first_output_may_not_be_the_logits_the_card_decides(kind):
    with pytest.raises(ModelError, match=r"`output = 1` \(4 values"):
        sampled(Net(DOUBTFUL[kind]))
    for card in [(1, None), (-1, None), (None, 4)]:
        torch.testing.assert_close(sampled(Net(DOUBTFUL[kind]), card), sampled(Net(lambda net, h, z: z)))


def test_fewer_features_than_classes_change_nothing():
    assert sampled(Net(ENDINGS["logits, features"], classes=20)).shape[2] == 20
    with pytest.raises(ModelError, match="several outputs"):
        sampled(Net(DOUBTFUL["features, logits"], classes=20))


@pytest.mark.parametrize(
    "ending",
    [
        lambda net, h, z: z,
        lambda net, h, z: z.squeeze(),
        lambda net, h, z: z.view(-1).sigmoid(),
        lambda net, h, z: (torch.sigmoid(z), h),
    ],
)
def test_one_logit_is_two_classes(ending):
    z = Classifier(Net(None, classes=1), PREPROCESSING).eval()
    z.network.ending = lambda net, h, z: z
    z = z.run_network(torch.from_numpy(PIXELS[[0, 1, 0]]))
    torch.testing.assert_close(sampled(Net(ending, classes=1), no_dropout=True)[:, 0], torch.cat([0 * z, z], 1))


@pytest.mark.parametrize(
    ("ending", "classes"), [(lambda net, h, z: (h, z.squeeze().sigmoid()), 1), (ENDINGS["squeezed midway"], 4)]
)
def test_the_plan_makes_the_same_allowances(ending, classes):
    plain, planned = (sampled(Net(ending, classes), (-1,), engine=engine) for engine in ("plain", "eager"))
    torch.testing.assert_close(planned, plain)


def test_a_map_for_each_class_is_refused():
    with pytest.raises(ModelError, match=r"returns \[2, 2, 2\]"):
        sampled(Net(lambda net, h, z: z.view(-1, 2, 2)))
