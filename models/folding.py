"""Rewrites of an exported graph that leave its result as it was."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.utils.fusion import fuse_conv_bn_weights

aten = torch.ops.aten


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
        values = [None if each is None else attribute(module, each) for each in operands]
        folded = fuse_conv_bn_weights(*values[:4], epsilon, *values[4:])  # type: ignore[call-arg]
        with graph.inserting_before(conv):
            constants = [_constant(module, f"{conv.name}_{name}", value) for name, value in zip("wb", folded, strict=True)]
        conv.args = (x, *constants, *rest)
        norm.replace_all_uses_with(conv)
        graph.erase_node(norm)


def free_layout(module: GraphModule) -> None:
    """Drop what ties the graph to the memory layout and the precision that it was traced in."""
    for node in list(module.graph.nodes):
        if node.target is aten.view.default:
            node.target = aten.reshape.default
        elif node.target is aten._assert_tensor_metadata.default or node.op == "call_module":
            module.graph.erase_node(node)
        elif node.target is aten.contiguous.default:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def attribute(module: GraphModule, node: Node) -> Any:
    return reduce(getattr, str(node.target).split("."), module)


def _constant(module: GraphModule, name: str, value: Tensor) -> Node:
    module.register_buffer(name, value.detach())
    return module.graph.get_attr(name)
