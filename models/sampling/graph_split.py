"""Split a network's exported graph in two: what no dropout reaches, and what must run for every pass."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy

from ..loading.classifier import Classifier
from .dropout import Draw
from .graph_rewrites import aten, attribute, fix_pool_sizes, fold_batch_norms, free_layout

_DROPOUTS = (aten.dropout.default, aten.dropout_.default, aten.feature_dropout.default, aten.feature_dropout_.default)


class UnplannableError(Exception):
    """This network must run on the plain path, for the reason given."""


@dataclass(frozen=True)
class Plan:
    shared: GraphModule
    """From pixels [N, …] to a tuple of the tensors [N, …] that the passes start from."""
    per_pass: GraphModule
    """From those tensors, then each site's masks [W, …], to logits [N·W, C], an image's passes side by side."""
    draws: tuple[Draw, ...]
    shared_width: int
    """The most elements that a tensor has for each image; `pass_width` is the same for each pass."""
    pass_width: int


def make_plan(classifier: Classifier, draws: Sequence[Draw]) -> Plan:
    """`draws` are the dropout calls that a plain run makes. With none, every dropout in the graph is left off."""
    module = _export(classifier)
    free_layout(module)
    fix_pool_sizes(module)
    fold_batch_norms(module)
    graph = module.graph
    sites = []
    for node in [node for node in graph.nodes if node.target in _DROPOUTS]:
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


def _export(classifier: Classifier) -> GraphModule:
    logging.getLogger("torch.fx.experimental.symbolic_shapes").setLevel(logging.CRITICAL)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            batch = {0: torch.export.Dim.DYNAMIC}
            return torch.export.export(classifier, (classifier.probe(3),), dynamic_shapes=(batch,)).module()
    except Exception as error:  # Tracing the user's code may raise anything.
        raise UnplannableError(f"torch.export failed: {str(error).strip().partition(chr(10))[0][:200]}") from error


def _shared_graph(nodes: Sequence[Node], outputs: Sequence[Node]) -> Graph:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph


def _per_pass_graph(nodes: Sequence[Node], inputs: Sequence[Node], sites: Sequence[Node], batch: Any) -> Graph:
    graph = Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    given: dict[Node, Any] = {node: Proxy(graph.placeholder(f"given_{i}"), tracer) for i, node in enumerate(inputs)}
    masks: dict[Node, Any] = {site: Proxy(graph.placeholder(f"mask_{i}"), tracer) for i, site in enumerate(sites)}
    passes = masks[sites[0]].size(0) if sites else 1
    copies: dict[Node, Node] = {}

    def spread(node: Node) -> Any:
        # Multiplying by ones repeats each image without leaving the channels-last layout, as `repeat` would.
        ones = given[node].new_ones((passes, *[1] * (node.meta["val"].ndim - 1)))
        return (given[node].unsqueeze(1) * ones).flatten(0, 1) if sites else given[node]

    def copy(node: Node) -> Node:
        if node not in copies:
            if node in given:
                copies[node] = spread(node).node
            elif isinstance(size := node.meta.get("val"), torch.SymInt):
                copies[node] = (given[inputs[0]].size(0) * passes * _multiple(size, batch)).node
            else:  # Weights, and what is computed from them alone.
                copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in nodes:
        if node.op == "output":
            graph.output(copy(node.all_input_nodes[0]))
        elif node in masks:
            x = node.all_input_nodes[0]
            if x in given:
                by_image = given[x].unsqueeze(1)
            else:
                by_image = Proxy(copy(x), tracer).reshape(-1, passes, *map(int, x.meta["val"].shape[1:]))
            copies[node] = (by_image * masks[node]).flatten(0, 1).node
        else:
            copies[node] = graph.node_copy(node, copy)
    return graph


def _finish(module: GraphModule, graph: Graph) -> GraphModule:
    """Give the graph its own weights, channels-last. Convolutions then keep that layout from end to end."""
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
    values = (node.meta.get("val") for node in nodes)
    counts: Any = (math.prod(value.shape) for value in values if isinstance(value, Tensor))
    return max((int(count.node.expr.subs(batch, 1)) for count in counts if isinstance(count, torch.SymInt)), default=1)
