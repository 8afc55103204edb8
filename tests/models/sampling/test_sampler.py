import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from calibserve.models.engines.staged import eager
from calibserve.models.errors import ModelError
from calibserve.models.loading.classifier import Classifier
from calibserve.models.sampling import sampler as sampler_module
from calibserve.models.sampling.features import FeatureTaps
from calibserve.models.sampling.masking import Masking
from calibserve.models.sampling.masks import Masks, stratified_keep
from support.networks import PIXELS, PREPROCESSING, Net, sample, with_module


def in_place_and_unassigned(net, x):
    x = x + 1
    F.dropout(x, 0.3, net.training, inplace=True)
    return x


PLANNED = {
    "module": lambda: with_module(nn.Dropout(0.3)),
    "channel module": lambda: with_module(nn.Dropout2d(0.3)),
    "in-place module": lambda: with_module(nn.Dropout(0.3, inplace=True)),
    "functional": lambda: Net(lambda net, x: F.dropout(x, 0.3, net.training)),
    "functional channel": lambda: Net(lambda net, x: F.dropout2d(x, 0.3, net.training, inplace=True)),
    "always on": lambda: Net(lambda net, x: F.dropout(x, 0.3)),
    "behind an if": lambda: Net(lambda net, x: net.module(x) if net.training else x, module=nn.Dropout(0.3)),
    "unassigned": lambda: Net(in_place_and_unassigned),
    "used twice": lambda: Net(lambda net, x: net.module(net.module(x)) + net.module(x), module=nn.Dropout(0.3)),
    "beside one that is off": lambda: Net(lambda net, x: F.dropout(F.dropout(x, 0.5, False), 0.3, net.training)),
    "one-dimensional": lambda: Net(lambda net, x: F.dropout1d(x.flatten(2), 0.3, net.training).view_as(x)),
    "pooled on either side": lambda: with_module(
        nn.Sequential(nn.AdaptiveAvgPool2d((3, 5)), nn.Dropout(0.3), nn.AdaptiveAvgPool2d(8))
    ),
}
PLAIN = {
    "alpha": lambda: with_module(nn.AlphaDropout(0.3)),
    "gaussian": lambda: Net(lambda net, x: x * (1 + torch.randn_like(x)) if net.training else x),
    "known and unknown": lambda: with_module(nn.Sequential(nn.Dropout(0.3), nn.AlphaDropout(0.3))),
    "branching on data": lambda: Net(lambda net, x: F.dropout(x if x.sum() > 0 else -x, 0.3, net.training)),
    "batch not first": lambda: Net(lambda net, x: F.dropout(x.transpose(0, 1), 0.3, net.training).transpose(0, 1)),
    "scripted": lambda: with_module(torch.jit.script(nn.Dropout(0.3))),
}


@pytest.mark.parametrize("engine", ["eager", "openvino"])
@pytest.mark.parametrize("kind", PLANNED)
def test_the_plan_is_the_plain_network_under_the_same_masks(kind, engine):
    sampler = sample(PLANNED[kind](), engine=engine)
    assert (sampler.engine_name, sampler.plain_because) == (engine, None)
    reference, masks = Classifier(PLANNED[kind](), PREPROCESSING).train(), Masks(7, 0, torch.device("cpu"))
    reference.network.norm.eval()
    taps = FeatureTaps(reference)
    for image, logits, features in zip(torch.from_numpy(PIXELS), *sampler(PIXELS), strict=True):
        with torch.no_grad(), Masking(7, lambda index, draw: masks.get(index, draw, slice(7))):
            expected, early, last = taps(image.expand(7, -1, -1, -1))
        assert torch.allclose(logits, expected, atol=1e-5)
        assert torch.allclose(features, torch.cat([early, last], 1).mean(0), atol=1e-5)
        assert sampler.early_features == early.shape[1]
        assert logits.std(0).min() > 1e-3


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("kind", PLAIN)
def test_other_networks_say_so_and_still_sample_repeatably(kind):
    sampler = sample(PLAIN[kind]())
    logits = sampler(PIXELS).logits
    assert sampler.engine_name == "plain"
    assert sampler.plain_because
    assert logits.std(1).min() > 1e-3
    assert torch.equal(sample(PLAIN[kind]())(PIXELS[4:5]).logits, logits[4:5])


@pytest.mark.parametrize("engine", ["eager", "openvino", "plain"])
def test_an_answer_depends_on_the_seed_and_not_on_batch_or_chunks(monkeypatch, engine):
    whole = sample(PLANNED["used twice"](), engine=engine)(PIXELS)
    assert not torch.allclose(sample(PLANNED["used twice"](), seed=1)(PIXELS).logits, whole.logits, atol=1e-2)
    monkeypatch.setitem(
        sampler_module.MAX_ELEMENTS, "cpu", 3 * 256 // (4 if engine == "openvino" else 1)
    )  # Three passes at a time, so the last window overlaps.
    monkeypatch.setattr("calibserve.models.sampling.masks._MAX_READY_UNITS", 0)
    chunked = sample(PLANNED["used twice"](), engine=engine)
    for rows in (slice(None), slice(5, None)):
        for actual, expected in zip(chunked(PIXELS[rows]), whole, strict=True):
            assert torch.allclose(actual, expected[rows], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "engine"), [("used twice", "eager"), ("always on", "openvino"), ("known and unknown", "auto")]
)
@torch.no_grad()
def test_the_pass_without_dropout_is_the_ordinary_network_and_leaves_sampling_as_it_was(kind, engine):
    build = (PLANNED | PLAIN)[kind]
    sampler = sample(build(), engine=engine)
    before = sampler(PIXELS).logits
    with Masking(len(PIXELS), lambda *_: None):
        expected = Classifier(build(), PREPROCESSING).eval()(torch.from_numpy(PIXELS))
    assert torch.allclose(sampler.without_dropout(PIXELS), expected, atol=1e-5)
    assert torch.equal(sampler(PIXELS).logits, before)


def test_the_dropout_digest_follows_the_dropout_and_nothing_else():
    def digest(module, **options):
        return sample(with_module(module), engine="plain", **options).dropout_digest

    others = [nn.Dropout(0.2), nn.Dropout2d(0.3), nn.AlphaDropout(0.3), nn.Sequential(nn.Dropout(0.3), nn.Dropout(0.3))]
    assert len({digest(module) for module in (nn.Dropout(0.3), *others)}) == 5
    assert digest(nn.Sequential(nn.Dropout(0.3)), seed=1, passes=3) == digest(nn.Dropout(0.3)) == "570909043072c175"
    assert digest(nn.Dropout(0.3), no_dropout=True) is None


def test_what_dropout_cannot_reach_runs_once_and_batch_norm_is_folded_and_frozen():
    network = PLANNED["module"]()
    statistics = network.norm.running_mean.clone()
    plan = sample(network)._plan
    assert [stage.code.count("aten.conv2d") for stage in (plan.shared, plan.per_pass)] == [1, 1]
    assert "batch_norm" not in plan.per_pass.code
    assert torch.equal(network.norm.running_mean, statistics)


@pytest.mark.parametrize("passes", [2, 7, 32])
@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5])
def test_each_pass_is_an_exact_draw_and_each_unit_gets_its_share(passes, rate):
    dropped = ~stratified_keep(passes, rate, 100_000, np.random.default_rng(0))
    assert set(dropped.sum(0)) <= {np.floor(rate * passes), np.ceil(rate * passes)}
    assert dropped.mean(1) == pytest.approx(rate, abs=0.007)
    assert (dropped[:, 1:] & dropped[:, :-1]).mean(1) == pytest.approx(rate**2, abs=0.007)


@torch.no_grad()
def test_the_estimate_is_unbiased_and_less_noisy_than_torchs_own_dropout():
    sampler = sample(PLANNED["used twice"](), passes=8)
    image = torch.from_numpy(PIXELS[:1])
    engines = (eager(sampler._plan, Masks(8, seed, sampler.device), 2**20) for seed in range(1000))
    stratified = torch.cat([engine(image).logits.softmax(-1).mean(1) for engine in engines])
    independent = (
        Classifier(sampler.model.network, PREPROCESSING)(image.expand(40_000, -1, -1, -1))
        .softmax(-1)
        .view(-1, 8, 6)
        .mean(1)
    )
    error = (stratified.var(0) / len(stratified) + independent.var(0) / len(independent)).sqrt()
    assert ((stratified.mean(0) - independent.mean(0)).abs() < 4 * error).all()
    assert stratified.var(0).sum() < independent.var(0).sum() / 2


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: x,
        lambda net, x: F.dropout(x, 0.0),
        lambda net, x: x + 0 * F.dropout(x, 0.5),
        lambda net, x: F.dropout(x, 1.0),
    ],
)
def test_equal_passes_are_refused_with_both_remedies(middle):
    with pytest.raises(ModelError, match="--add-dropout head:.*--no-dropout"):
        sample(Net(middle))


@torch.no_grad()
def test_the_remedies():
    expected = Classifier(Net(lambda net, x: x), PREPROCESSING).eval()(torch.from_numpy(PIXELS))
    added = sample(Net(lambda net, x: x), add_dropout="head:0.25", passes=8)
    assert [(site.module, site.draw.rate) for site in added.sites] == [("head", 0.25)]
    assert torch.allclose(added(PIXELS).logits.mean(1), expected, atol=1e-5)  # Each unit is kept in exactly six passes.
    for kind in (PLANNED["always on"], PLAIN["alpha"], PLAIN["branching on data"]):
        single = sample(kind(), no_dropout=True)
        assert torch.allclose(single(PIXELS).logits, expected[:, None], atol=1e-5)
    assert added.fingerprint != single.fingerprint
    for text in ("0.2", "head:1", "head:x", "all:0.2"):
        with pytest.raises(ModelError, match="head:RATE"):
            sample(Net(lambda net, x: x), add_dropout=text)


@pytest.mark.parametrize(
    "last",
    [
        nn.Softmax(1),
        lambda z: z.softmax(-1),
        lambda z: F.log_softmax(z, 1).exp(),
        lambda z: {"logits": z},
        lambda z: (z, 0 * z),
    ],
)
@pytest.mark.parametrize("module", [nn.Dropout(0.3), nn.AlphaDropout(0.3)])
def test_probabilities_are_never_taken_for_logits(last, module):
    assert torch.allclose(
        sample(with_module(module, last=last))(PIXELS).logits, sample(with_module(module))(PIXELS).logits, atol=1e-5
    )


def test_odd_outputs_are_noticed():
    assert sample(with_module(nn.Dropout(0.3), last=nn.LogSoftmax(1))).emits_log_probabilities
    for last, cause in [(torch.sigmoid, "return logits"), (lambda z: z / 0, "NaN")]:
        with pytest.raises(ModelError, match=cause):
            sample(with_module(nn.Dropout(0.3), last=last))
    with pytest.raises(ModelError, match="self.training"):
        sample(Net(lambda net, x: F.dropout(x, 0.3) * (1 + net.training)))


def test_out_of_memory_halves_the_chunks_and_retries():
    sampler = sample(PLANNED["module"]())
    expected, work = sampler(PIXELS).logits, sampler._max_elements

    def exhausted(_):
        raise torch.OutOfMemoryError

    sampler._chosen = sampler._chosen._replace(engine=exhausted)
    assert torch.allclose(sampler(PIXELS).logits, expected, atol=1e-5)
    assert sampler._max_elements == work // 2


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")])
def test_out_of_memory_while_planning_is_an_error_and_not_a_reason_for_the_plain_path(monkeypatch, error):
    def exhausted(*_, **__):
        raise error

    monkeypatch.setattr(torch.export, "export", exhausted)
    with pytest.raises(ModelError, match="too little free memory"):
        sample(PLANNED["module"]())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_everything_in_the_plan_follows_the_device(dtype):
    """Fake tensors refuse to mix devices as real ones do, and need no GPU."""
    plan = sample(PLANNED["used twice"]())._plan
    stages = [copy.deepcopy(stage) for stage in (plan.shared, plan.per_pass)]
    with FakeTensorMode(allow_non_fake_inputs=True):
        for stage in stages:
            for name, weight in list(stage.named_buffers()):
                setattr(stage, name, torch.empty(weight.shape, dtype=dtype, device="meta"))
        engine = eager(
            replace(plan, shared=stages[0], per_pass=stages[1]), Masks(7, 0, torch.device("meta")), 2**20, dtype
        )
        logits = engine(torch.empty(PIXELS.shape, dtype=torch.uint8)).logits
    assert (logits.device.type, logits.dtype, logits.shape) == ("meta", torch.float32, (6, 7, 6))
