"""Rewrites of an exported graph that leave its result as it was."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.utils.fusion import fuse_conv_bn_weights

aten = torch.ops.aten

DROPOUTS = (aten.dropout.default, aten.dropout_.default, aten.feature_dropout.default, aten.feature_dropout_.default)

_LAYERS = (aten.conv2d.default, aten.conv2d.padding, aten.linear.default)
# cuDNN's fused 7×7 convolution is reported to be many times slower than the separate kernels.
_LARGEST_FUSED_KERNEL = 3
_CONV_DEFAULTS: tuple[Any, ...] = ([1, 1], [0, 0], [1, 1], 1)  # Stride, padding, dilation and groups.


def name_layers(module: GraphModule) -> None:
    """Name each convolution and linear layer after its weight. The name stays with it through later rewrites."""
    for node in module.graph.nodes:
        if node.target in _LAYERS and node.args[1].op == "get_attr":
            node.meta["layer"] = node.args[1].target.removeprefix("classifier.network.")


def layer_name(node: Node) -> str:
    """The name that `name_layers` gave the node, or an empty string."""
    return str(node.meta.get("layer", ""))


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
                add_constant(module, f"{conv.name}_{name}", value) for name, value in zip("wb", folded, strict=True)
            ]
        conv.args = (x, *constants, *rest)
        norm.replace_all_uses_with(conv)
        graph.erase_node(norm)


def free_layout(module: GraphModule) -> None:
    """Drop what ties the graph to the memory layout, batch size and precision that it was traced in."""
    for node in list(module.graph.nodes):
        if node.target is aten.view.default:  # It fails on a channels-last tensor.
            node.target = aten.reshape.default
        elif node.target is aten._assert_tensor_metadata.default or node.op == "call_module":
            module.graph.erase_node(node)
        elif node.target is aten.contiguous.default:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def pool_spatial_means(module: GraphModule) -> None:
    """Write each mean over a whole feature map as average pooling, which OpenVINO runs several times faster."""
    graph = module.graph
    for node in [node for node in graph.nodes if node.target in (aten.mean.dim, aten.adaptive_avg_pool2d.default)]:
        x = node.all_input_nodes[0]
        given, wanted = x.meta["val"].shape, node.meta["val"].shape
        is_spatial = node.target is not aten.mean.dim or {axis % 4 for axis in node.args[1] or ()} == {2, 3}
        if len(given) == 4 and is_spatial and wanted.numel() == given[:2].numel():
            with graph.inserting_before(node):
                pooled = graph.call_function(aten.avg_pool2d.default, (x, list(given[2:])))
            node.target, node.args, node.kwargs = aten.reshape.default, (pooled, list(wanted)), {}
    module.recompile()


def fuse_for_cudnn(module: GraphModule) -> None:
    """Run a convolution, its bias, any residual sum and its ReLU as one cuDNN kernel, which saves trips to memory."""
    graph = module.graph

    def fusable(node: Any) -> bool:
        """Whether it is an ungrouped convolution with a bias and a small kernel, whose result is used only once."""
        if node.target is not aten.conv2d.default or len(node.users) > 1 or not 3 <= len(node.args) <= 6:
            return False
        return node.args[2] is not None and max(node.args[1].meta["val"].shape[2:]) <= _LARGEST_FUSED_KERNEL

    for relu in [node for node in graph.nodes if node.target in (aten.relu.default, aten.relu_.default)]:
        (source,) = relu.all_input_nodes
        is_sum = source.target in (aten.add.Tensor, aten.add_.Tensor) and len(source.users) == 1 and not source.kwargs
        shapes = [str(getattr(term.meta.get("val"), "shape", None)) for term in source.all_input_nodes]
        is_residual = is_sum and len(shapes) == 2 and shapes[0] == shapes[1]  # cuDNN does not broadcast.
        terms = source.all_input_nodes if is_residual else [source]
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
    return attrgetter(str(node.target))(module)


def add_constant(module: GraphModule, name: str, value: Tensor) -> Node:
    module.register_buffer(name, value.detach())
    node = module.graph.get_attr(name)
    node.meta["val"] = value.to("meta")
    return node
