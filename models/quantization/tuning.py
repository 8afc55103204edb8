"""Learn from real images how to round each layer's input, and which layers suffer most from rounding."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from ..errors import ModelError
from ..sampling.graph_rewrites import DROPOUTS, aten, layer_name
from .rounding import input_grid, quantize_graph
from .statistics import InputStatistics, Quantization

_BATCH = 8
# Ranking runs the network once for each layer, so it uses few images.
_RANKING_IMAGES = 16
# Magnitudes are counted in bins of equal ratio, 16 to a doubling, so that one pass serves inputs of any scale.
_OCTAVES, _BINS = (-30, 30), 960
_MAGNITUDES = torch.logspace(*_OCTAVES, _BINS + 1, base=2, dtype=torch.float64)[1:]


def propose_quantizations(module: GraphModule, pixels: Tensor) -> Iterator[tuple[Quantization, list[str]]]:
    """Ways to quantize the graph, the fastest first, each with the layers that it keeps in floating point.

    The first keeps none. The next keep the most sensitive 1, 2, 4 and so on, up to half of the layers.
    """
    if not (layers := measure_inputs(module, pixels)):
        raise ModelError("the network has no convolution or linear layer with fixed weights, so nothing to quantize")
    yield layers, []
    ranked = rank_by_sensitivity(module, layers, pixels[:_RANKING_IMAGES])
    half = len(ranked) // 2
    for count in sorted({min(2**power, half) for power in range(half.bit_length() + 1)} - {0}):
        yield {name: layers[name] for name in layers if name not in ranked[:count]}, ranked[:count]


def measure_inputs(module: GraphModule, pixels: Tensor) -> Quantization:
    """Describe the input of every convolution and linear layer, from one pass of each image with dropout on."""
    tallies: dict[str, _Tally] = defaultdict(_Tally)

    def count(layer: Node, x: Tensor) -> None:
        tallies[layer_name(layer)].add(x if layer.target is aten.linear.default else x.movedim(-3, -1))

    _Runner(module, dropout=True, visit=count).logits(pixels)
    return {name: tally.statistics() for name, tally in tallies.items() if tally.magnitudes.any()}


def rank_by_sensitivity(module: GraphModule, layers: Quantization, pixels: Tensor) -> list[str]:
    """The layers, ordered by how far rounding each one alone moves the probabilities, the worst first."""
    exact = _Runner(module, dropout=False).logits(pixels).log_softmax(-1)

    def divergence(name: str) -> float:
        rounded = _Runner(quantize_graph(module, {name: layers[name]}), dropout=False).logits(pixels)
        return (exact.exp() * (exact - rounded.log_softmax(-1))).sum().item()

    return sorted(layers, key=divergence, reverse=True)


class _Tally:
    """What has been seen so far of one layer's input."""

    def __init__(self) -> None:
        self.magnitudes = torch.zeros(_BINS, dtype=torch.float64)
        self._sums, self._rows, self._signed = torch.zeros((), dtype=torch.float64), 0, False

    def add(self, x: Tensor) -> None:
        """Count a tensor whose last axis is the channels."""
        self.magnitudes += x[x != 0].abs().log2().histc(_BINS, *_OCTAVES)
        self._sums = self._sums + x.flatten(0, -2).sum(0).double()
        self._rows += x[..., 0].numel()
        self._signed |= bool(x.min() < 0)

    def statistics(self) -> InputStatistics:
        limit = min(_MAGNITUDES[self.magnitudes > 0].tolist(), key=self._squared_error)
        return InputStatistics(limit=limit, signed=self._signed, means=tuple((self._sums / self._rows).tolist()))

    def _squared_error(self, limit: float) -> float:
        """A lower limit gives finer steps, but clips the largest values."""
        step, _ = input_grid(limit, self._signed)
        rounding = _MAGNITUDES.square().clamp(max=step**2 / 12)
        clipping = (_MAGNITUDES - limit).clamp(min=0).square()
        return (self.magnitudes @ (rounding + clipping)).item()


class _Runner(Interpreter):
    """Runs a graph with dropout on or off, and shows `visit` each layer with its input."""

    def __init__(self, module: GraphModule, dropout: bool, visit: Callable[[Node, Tensor], None] | None = None) -> None:
        super().__init__(module)
        self._dropout, self._visit = dropout, visit

    @torch.no_grad()
    def logits(self, pixels: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return torch.cat([self.run(batch)[0] for batch in pixels.split(_BATCH)])

    def run_node(self, n: Node) -> Any:
        if n.target in DROPOUTS and not self._dropout:
            return self.env[n.all_input_nodes[0]]
        if self._visit and layer_name(n):
            self._visit(n, self.env[n.all_input_nodes[0]])
        return super().run_node(n)
