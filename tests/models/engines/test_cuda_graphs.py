"""What can be checked of the GPU engine with no GPU. The rest is in tests/gpu."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from calibserve.models import architectures
from calibserve.models.engines.candidates import list_candidates
from calibserve.models.engines.cuda_graphs import CudaGraphs
from calibserve.models.engines.staged import eager
from calibserve.models.sampling.graph_rewrites import fuse_for_cudnn
from calibserve.models.sampling.options import SamplerOptions
from support.networks import PIXELS, sample

IMAGES = torch.from_numpy(PIXELS)


@pytest.fixture(scope="module")
def sampler():
    """The bundled architecture, behind a 7×7 convolution."""
    torch.manual_seed(0)
    return sample(nn.Sequential(nn.Conv2d(3, 3, 7, padding=3), nn.ReLU(), architectures.small(6)), passes=4)


@pytest.fixture
def cudnn_on_the_cpu():
    """CPU kernels for cuDNN's fused operators. Calls still go through PyTorch's own signatures for them."""

    def add_relu(x, weight, residual, alpha, *bias_and_geometry):
        result = F.conv2d(x, weight, *bias_and_geometry)
        assert result.shape == residual.shape
        return (result + alpha * residual).relu()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution_relu", lambda *arguments: F.conv2d(*arguments).relu(), "CPU")
        library.impl("cudnn_convolution_add_relu", add_relu, "CPU")
        yield


@torch.no_grad()
def test_fusing_for_cudnn_changes_no_answer_and_leaves_large_kernels_alone(sampler, cudnn_on_the_cpu):
    shared, per_pass = copy.deepcopy(sampler._plan.shared), copy.deepcopy(sampler._plan.per_pass)
    fuse_for_cudnn(shared)
    fuse_for_cudnn(per_pass)
    code = shared.code + per_pass.code
    # What stays unfused is the 7×7 convolution, and the shortcut, which has no ReLU.
    assert [code.count(name) for name in ("convolution_relu(", "convolution_add_relu(", "aten.conv2d")] == [7, 3, 2]
    fused = eager(replace(sampler._plan, shared=shared, per_pass=per_pass), sampler._plain.masks, 2**20)
    for actual, expected in zip(fused(IMAGES), sampler(PIXELS), strict=True):
        assert torch.allclose(actual, expected, atol=1e-6)


@torch.no_grad()
def test_every_graph_is_captured_in_one_pool_and_on_one_stream(sampler, monkeypatch):
    capture = Mock(return_value=nullcontext())
    for name in ("graph_pool_handle", "Stream", "current_stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, Mock)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    staged = eager(sampler._plan, sampler._plain.masks, 5 * 4 * sampler._plan.pass_width)
    assert CudaGraphs(staged, IMAGES[:1]).batch_sizes == [4, 2, 1]
    assert capture.call_count == 3
    assert len({call.args[1:] for call in capture.call_args_list}) == 1


def test_a_gpu_tries_float16_first_unless_told_otherwise(sampler):
    def tried(**options):
        candidates = list_candidates(sampler._plan, torch.device("cuda"), SamplerOptions(**options), 1, 2**20, IMAGES)
        return [(each.name, each.precision) for each in candidates]

    in_float32 = [("cuda-graphs", "float32")] * 2 + [("eager", "float32")]
    assert tried() == [("cuda-graphs", "float16")] * 2 + in_float32
    assert tried(precision="float32") == in_float32
    assert tried(engine="eager") == in_float32[-1:]
