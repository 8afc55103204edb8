import argparse
import collections
import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from calibserve.models.errors import ModelError
from calibserve.models.loading.checkpoints import load_weights


def network(seed=1, blocks=2):
    torch.manual_seed(seed)
    body = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(blocks)))
    return nn.Sequential(collections.OrderedDict(body=body, fc=nn.Linear(4, 3)))


TRAINED, OTHER = network(2).state_dict(), network(3).state_dict()


def under(prefix, state=TRAINED):
    return {prefix + name: value for name, value in state.items()}


class Settings(dict):
    """As Lightning and EasyDict keep hyperparameters."""


CLUTTER = {
    "args": argparse.Namespace(lr=0.1, data=Path("images")),
    "best": np.float64(0.9),
    "history": np.arange(3),
    "hyper_parameters": Settings(when=datetime.date(2020, 1, 1), seen={1, 2}, key=nn.ReLU),
    "meters": collections.defaultdict(list, loss=collections.deque([1.0])),
    "optimizer": {"state": {0: {"momentum": torch.ones(4, 4)}}},
}
SAVED = {
    "bare": TRAINED,
    "wrapped": {"state_dict": TRAINED, "epoch": 3},
    "any key": {"snapshot": {"params": TRAINED}},
    "DataParallel": {"model": under("module."), "optimizer": {}},
    "compiled, in float64": {f"_orig_mod.module.{k}": v.double() for k, v in TRAINED.items() if "batches" not in k},
    "compiled submodule": {name.replace("body.", "body._orig_mod."): value for name, value in TRAINED.items()},
    "any prefix": {"state_dict": under("learner.net.")},
    "beside a loss": {"state_dict": under("model.") | {"criterion.weight": torch.ones(3)}},
    "among a loss": TRAINED | {"criterion.weight": torch.ones(3)},
    "by part": {"body": network(2).body.state_dict(), "fc": network(2).fc.state_dict()},
    "with objects": {"state_dict": TRAINED, **CLUTTER},
    "in a subclass of dict": Settings(weights=TRAINED),
    "twice, the same": {"a": TRAINED, "b": under("module.")},
    "averaged only": {"ema": under("module.") | {"n_averaged": torch.tensor(5)}},
    "before the average": {"model_ema": OTHER, "weights": TRAINED},
}


@pytest.fixture
def load(tmp_path):
    def load(checkpoint, key=None, blocks=2, **options):
        torch.save(checkpoint, tmp_path / "w.pt", **options)
        load_weights(loaded := network(blocks=blocks), tmp_path / "w.pt", key)
        return loaded.state_dict()

    return load


@pytest.mark.parametrize("kind", SAVED)
def test_checkpoints_as_training_leaves_them(load, kind):
    torch.testing.assert_close(load(SAVED[kind]), TRAINED, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol", "ignore:Couldn't retrieve source")
@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_objects_are_passed_over_and_no_code_runs(load, tmp_path, options):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.testing.assert_close(load({"state_dict": TRAINED, "hook": Touch(), **CLUTTER}, **options), TRAINED)
    assert not (tmp_path / "ran").exists()


def test_averaged_weights_are_named_and_can_be_chosen(load, caplog):
    checkpoint = {"state_dict": TRAINED, "state_dict_ema": under("module.", OTHER)}
    torch.testing.assert_close(load(checkpoint), TRAINED)
    assert 'averaged (EMA) weights. To use those instead, put weights_key = "state_dict_ema"' in caplog.text
    torch.testing.assert_close(load(checkpoint, "state_dict_ema"), OTHER)
    with pytest.raises(ModelError, match="under 'ema'"):
        load(checkpoint, "ema")


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        (under("student.") | under("teacher.", OTHER), "several times.*weights_key"),
        (network(blocks=3).state_dict(), "unexpected: body.2.0.weight"),
        (TRAINED | {"fc2.weight": torch.ones(3, 3)}, "unexpected: fc2.weight"),
        (under("net.", network(blocks=1).state_dict()), "missing: body.1.0.weight"),
        (TRAINED | {"fc.bias": torch.full((3,), torch.nan)}, "not finite: fc.bias"),
        (network(), r"model.state_dict\(\)"),
    ],
)
def test_a_checkpoint_of_another_network_is_refused(load, checkpoint, cause):
    with pytest.raises(ModelError, match=cause):
        load(checkpoint)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "not a checkpoint.*git lfs pull"),
        (b"<!DOCTYPE html>", "not a checkpoint.*web page"),
        (b"", "not a checkpoint.*empty"),
        (b"PK\3\4 and no more", "truncated or damaged"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_called_what_it_is(tmp_path, content, cause):
    (tmp_path / "w.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        load_weights(network(), tmp_path / "w.safetensors")


def test_the_bytes_decide_the_format(tmp_path):
    save_file(TRAINED, tmp_path / "w.bin")
    load_weights(loaded := network(), tmp_path / "w.bin")
    torch.testing.assert_close(loaded.state_dict(), TRAINED)
