"""Rewrite an exported graph so that it rounds the inputs and weights of its layers to 8-bit integers.

The graph still computes in floating point, on values that lie on the integers' grid, so any engine can run it.
OpenVINO recognises the pattern and uses integer kernels. Stored int8 models depend on the rules in this file.
"""

import copy

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..errors import ModelError
from ..sampling.graph_rewrites import add_constant, aten, attribute, layer_name
from .statistics import InputStatistics, Quantization

# Processors without VNNI add pairs of 8-bit products in 16 bits, which overflows unless the weights keep to 7 bits:
# 2 · 255 · 63 < 2¹⁵. Using 7 bits everywhere gives every processor the same model.
_LARGEST_WEIGHT = 63
_MISMATCH = "the int8 file does not fit the network's layer {}; run `calibserve quantize` again"


def quantize_graph(original: GraphModule, layers: Quantization) -> GraphModule:
    """A copy of the graph in which the given layers are rounded."""
    module = GraphModule(original, copy.deepcopy(original.graph))
    nodes = [node for node in module.graph.nodes if layer_name(node) in layers]
    if missing := layers.keys() - map(layer_name, nodes):
        raise ModelError(_MISMATCH.format(min(missing)))
    for node in nodes:
        _round_input(module, node, layers[layer_name(node)])
        _round_weight(module, node, layers[layer_name(node)])
    module.recompile()
    return module


def input_grid(limit: float, signed: bool) -> tuple[float, int]:
    """The step between neighbouring bytes, and the byte that stands for zero."""
    zero = 128 if signed else 0
    return limit / (255 - zero), zero


def _round_input(module: GraphModule, layer: Node, statistics: InputStatistics) -> None:
    """The input's other users, such as a residual sum, get it rounded too, so that it is stored only as bytes."""
    x = layer.all_input_nodes[0]
    operator = aten.fake_quantize_per_tensor_affine.default
    if x.target is not operator:
        with module.graph.inserting_after(x):
            rounded = module.graph.call_function(
                operator, (x, *input_grid(statistics.limit, statistics.signed), 0, 255)
            )
        rounded.meta["val"] = x.meta["val"]
        x.replace_all_uses_with(rounded, lambda user: user is not rounded)


def _round_weight(module: GraphModule, layer: Node, statistics: InputStatistics) -> None:
    """Each output channel has its own step. The bias is corrected for the mean error that rounding gives the output."""
    x, weight, bias, *geometry = layer.args if len(layer.args) > 2 else (*layer.args, None)
    assert isinstance(weight, Node)
    values = attribute(module, weight).detach()
    if not statistics.means or len(statistics.means) % values.shape[1]:
        raise ModelError(_MISMATCH.format(layer_name(layer)))
    steps = values.flatten(1).abs().amax(1).clamp(min=1e-12) / _LARGEST_WEIGHT
    zeros = torch.zeros_like(steps, dtype=torch.int32)
    operator = aten.fake_quantize_per_channel_affine.default
    axis_and_bounds = 0, -127, 127  # The bounds are never reached. They tell OpenVINO that the weights are int8.
    correction = _mean_output(values - operator(values, steps, zeros, *axis_and_bounds), statistics)

    graph = module.graph
    with graph.inserting_before(layer):
        step, zero, shift = (
            add_constant(module, f"{layer.name}_{name}", value)
            for name, value in (("steps", steps), ("zeros", zeros), ("correction", correction))
        )
        rounded = graph.call_function(operator, (weight, step, zero, *axis_and_bounds))
        corrected = shift if bias is None else graph.call_function(aten.add.Tensor, (bias, shift))
    rounded.meta["val"] = weight.meta["val"]
    layer.args = (x, rounded, corrected, *geometry)


def _mean_output(weight: Tensor, statistics: InputStatistics) -> Tensor:
    """Each output channel's mean under this weight, which may be that of a grouped convolution."""
    means = weight.new_tensor(statistics.means).view(-1, weight.shape[1])
    by_channel = weight.reshape(len(means), -1, weight.shape[1], weight[0, 0].numel()).sum(-1)
    return (by_channel * means[:, None]).sum(-1).flatten()
