"""Split a network's exported graph in two: what no dropout reaches, and what must run for every pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from .graph_export import UnplannableError
from .graph_rewrites import DROPOUTS, attribute
from .masking import Draw


@dataclass(frozen=True)
class Plan:
    shared: GraphModule
    """From pixels [N, …] to a tuple of the tensors [N, …] that the passes start from."""
    per_pass: GraphModule
    """From those tensors, then each site's masks [W, …], to the logits, early features and last features.

    Each has N·W rows, in which an image's passes are adjacent. Features that no dropout reaches have only N.
    """
    draws: tuple[Draw, ...]
    shared_width: int
    """The size of the shared stage's largest tensor, for one image."""
    pass_width: int
    """The size of the other stage's largest tensor, for one pass."""
    is_quantized: bool = False


def split_graph(module: GraphModule, draws: Sequence[Draw]) -> Plan:
    """`draws` are the dropout calls that a plain run makes. With none, every dropout in the graph is left off."""
    graph = module.graph
    sites = []
    for node in [node for node in graph.nodes if node.target in DROPOUTS]:
        x, rate, active = node.args
        if draws and active and rate > 0:
            sites.append(node)
        else:
            node.replace_all_uses_with(x)
            graph.erase_node(node)
    if [site.args[1] for site in sites] != [draw.rate for draw in draws]:
        raise UnplannableError(f"its exported graph has {len(sites)} dropout sites, and a plain run {len(draws)}")

    reached = set(sites)
    for node in graph.nodes:
        if node.op == "output" or reached.intersection(node.all_input_nodes):
            reached.add(node)
    (pixels,) = graph.find_nodes(op="placeholder")
    batch = pixels.meta["val"].shape[0].node.expr
    before = [node for node in graph.nodes if node not in reached]
    handed_over = [node for node in before if reached.intersection(node.users) and _is_per_image(node, batch)]
    after = [node for node in graph.nodes if node in reached]
    return Plan(
        shared=_finish(module, _shared_graph(before, handed_over)),
        per_pass=_finish(module, _per_pass_graph(after, handed_over, sites, batch)),
        draws=tuple(draws),
        shared_width=_width(before, batch),
        pass_width=_width(after, batch),
    )


def _shared_graph(nodes: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph


def _per_pass_graph(nodes: Sequence[Node], inputs: Sequence[Node], sites: Sequence[Node], batch: Any) -> Graph:
    graph = Graph()
    given = {node: graph.placeholder(f"given_{index}") for index, node in enumerate(inputs)}
    masks = {site: graph.placeholder(f"mask_{index}") for index, site in enumerate(sites)}
    images = graph.call_method("size", (given[inputs[0]], 0))
    passes = graph.call_method("size", (masks[sites[0]], 0)) if sites else 1
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        """The node's counterpart with a row for each image and pass. Weights are copied in when first needed."""
        if node not in copies:
            if node in given:
                copies[node] = graph.call_function(_repeat, (given[node], passes))
            elif node in masks:
                x = node.all_input_nodes[0]
                copies[node] = graph.call_function(_apply_masks, (given.get(x) or copy(x), masks[node], images))
            elif isinstance(size := node.meta.get("val"), torch.SymInt):
                copies[node] = graph.call_function(math.prod, ([images, passes, _multiple(size, batch)],))
            elif node.op == "output":
                logits, *features = node.all_input_nodes
                copies[node] = graph.output((copy(logits), *(given.get(each) or copy(each) for each in features)))
            else:
                copies[node] = graph.node_copy(node, copy)
            copies[node].meta["val"] = node.meta.get("val")
        return copies[node]

    for node in nodes:
        copy(node)
    return graph


def _repeat(x: Tensor, passes: int) -> Tensor:
    """Repeat each image's row once for every pass."""
    if len(x) == 1:
        return x.expand(passes, *x.shape[1:]).clone()
    # Multiplying by ones keeps the channels-last layout, which `repeat_interleave` would lose.
    return _apply_masks(x, x.new_ones(passes, *[1] * (x.ndim - 1)), len(x))


def _apply_masks(x: Tensor, masks: Tensor, images: int) -> Tensor:
    """Multiply each image by every mask. `x` has either one row for each image, or one for each image and pass."""
    if images == 1:  # Without the extra axis, OpenVINO can keep its own memory layout.
        return x * masks
    return (x.reshape(images, -1, *x.shape[1:]) * masks).flatten(0, 1)


def _finish(module: GraphModule, graph: Graph) -> GraphModule:
    """Give the graph the weights that it uses, channels-last, so that its convolutions all keep that layout."""
    weights: dict[str, Any] = {}
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
            continue
        value = attribute(module, node)
        if isinstance(value, Tensor):
            value = value.detach().to(memory_format=torch.channels_last if value.ndim == 4 else torch.preserve_format)
        node.target = f"weight_{len(weights)}"
        weights[node.target] = value
    return GraphModule(weights, graph).eval()


def _is_per_image(node: Node, batch: Any) -> bool:
    """Whether the node is a tensor with one row for each image, unlike a weight or a size."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor):
        return False
    varying = [size.node.expr if isinstance(size, torch.SymInt) else None for size in value.shape]
    if any(varying[1:]) or (any(varying) and varying[0] != batch):
        raise UnplannableError(f"the batch is not the first axis of {node.name}")
    return any(varying)


def _multiple(size: torch.SymInt, batch: Any) -> int:
    if not (ratio := size.node.expr / batch).is_Integer:
        raise UnplannableError("a size in it is not a multiple of the batch")
    return int(ratio)


def _width(nodes: Sequence[Node], batch: Any) -> int:
    """The most elements that any of the nodes has in a batch of one."""
    values = (node.meta.get("val") for node in nodes)
    counts: Any = (math.prod(value.shape) for value in values if isinstance(value, Tensor))
    return max((int(count.node.expr.subs(batch, 1)) for count in counts if isinstance(count, torch.SymInt)), default=1)
