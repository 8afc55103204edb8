"""Rewrites of an exported graph that leave its result as it was."""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.utils.fusion import fuse_conv_bn_weights

aten = torch.ops.aten

# `view` fails on a channels-last tensor. And called as operators, these would fix the batch size when traced for ONNX.
_AS_METHODS = {
    aten.view.default: "reshape",
    aten.reshape.default: "reshape",
    aten.expand.default: "expand",
    aten.sym_size.int: "size",
}
_CONV_DEFAULTS: tuple[Any, ...] = ([1, 1], [0, 0], [1, 1], 1)  # Stride, padding, dilation and groups.


def fold_batch_norms(module: GraphModule) -> None:
    """Merge each frozen BatchNorm into the convolution that feeds it alone."""
    graph = module.graph
    for norm in graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        conv, weight, bias, mean, variance, training, _, epsilon, _ = norm.args
        if training or conv.target not in (aten.conv2d.default, aten.conv2d.padding) or len(conv.users) > 1:
            continue
        x, conv_weight, conv_bias, *rest = (*conv.args, None)[: max(3, len(conv.args))]
        operands = (conv_weight, conv_bias, mean, variance, weight, bias)
        if any(each is not None and each.op != "get_attr" for each in operands):
            continue
        values: Any = [None if each is None else attribute(module, each) for each in operands]
        folded = fuse_conv_bn_weights(*values[:4], epsilon, *values[4:])  # type: ignore[call-arg]
        with graph.inserting_before(conv):
            constants = [
                _constant(module, f"{conv.name}_{name}", value) for name, value in zip("wb", folded, strict=True)
            ]
        conv.args = (x, *constants, *rest)
        norm.replace_all_uses_with(conv)
        graph.erase_node(norm)


def free_layout(module: GraphModule) -> None:
    """Drop what ties the graph to the memory layout, batch size and precision that it was traced in."""
    for node in list(module.graph.nodes):
        if node.target in _AS_METHODS:
            node.op, node.target = "call_method", _AS_METHODS[node.target]
        elif node.target is aten._assert_tensor_metadata.default or node.op == "call_module":
            module.graph.erase_node(node)
        elif node.target is aten.contiguous.default:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def fix_pool_sizes(module: GraphModule) -> None:
    """ONNX pools adaptively only down to 1×1. At a known input size, any other is a matrix product on each side."""
    graph = module.graph
    for pool in graph.find_nodes(op="call_function", target=aten.adaptive_avg_pool2d.default):
        (x,) = pool.all_input_nodes
        given, wanted = x.meta["val"], tuple(pool.meta["val"].shape[-2:])
        if wanted == (1, 1):
            continue
        rows, columns = (
            F.adaptive_avg_pool1d(torch.eye(size, device=given.device), pooled)
            for size, pooled in zip(given.shape[-2:], wanted, strict=True)
        )
        with graph.inserting_before(pool):
            narrow = graph.call_function(aten.matmul.default, (x, _constant(module, f"{pool.name}_columns", columns)))
            narrow.meta = x.meta
            pool.target, pool.args = aten.matmul.default, (_constant(module, f"{pool.name}_rows", rows.T), narrow)


def fuse_for_cudnn(module: GraphModule) -> None:
    """Make convolution, bias, any residual sum and ReLU one kernel. Apart, the last three cost as much as the first."""
    graph = module.graph

    def fusable(node: Any) -> bool:
        is_conv = isinstance(node, Node) and node.target is aten.conv2d.default and len(node.users) == 1
        return is_conv and 3 <= len(node.args) <= 6 and node.args[2] is not None  # With a bias, and not grouped.

    for relu in [node for node in graph.nodes if node.target in (aten.relu.default, aten.relu_.default)]:
        (source,) = relu.all_input_nodes
        is_sum = source.target in (aten.add.Tensor, aten.add_.Tensor) and len(source.users) == 1 and not source.kwargs
        terms = source.all_input_nodes if is_sum and len(source.all_input_nodes) == 2 else [source]
        if (conv := next(filter(fusable, terms), None)) is None:
            continue
        x, weight, bias, *geometry = conv.args + _CONV_DEFAULTS[len(conv.args) - 3 :]
        if residual := [term for term in terms if term is not conv]:
            relu.target, relu.args = torch.cudnn_convolution_add_relu, (x, weight, *residual, 1, bias, *geometry)
            graph.erase_node(source)
        else:
            relu.target, relu.args = torch.cudnn_convolution_relu, (x, weight, bias, *geometry)
        graph.erase_node(conv)
    module.recompile()


def attribute(module: GraphModule, node: Node) -> Any:
    return reduce(getattr, str(node.target).split("."), module)


def _constant(module: GraphModule, name: str, value: Tensor) -> Node:
    module.register_buffer(name, value.detach())
    return module.graph.get_attr(name)
