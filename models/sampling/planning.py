"""Make a network's plan, and prove it against the network's own code."""

from dataclasses import replace

from ..engines.candidates import TOLERANCES
from ..engines.plain import Plain
from ..engines.selection import disagreement
from ..engines.staged import Chunking, eager
from ..quantization.rounding import quantize_graph
from ..quantization.statistics import Quantization
from .graph_export import UnplannableError, export_graph, unplannable_if_it_fails
from .graph_split import Plan, split_graph


def make_plan(plain: Plain, quantization: Quantization | None) -> Plan:
    if other := [site.module for site in plain.sites if site.draw is None]:
        raise UnplannableError(f"{other[0]} is random in a way that masks cannot replace")
    graph, draws = export_graph(plain.network), [site.draw for site in plain.sites if site.draw]
    plan = split_graph(graph, draws)
    _verify(plan, plain)
    if quantization is None:
        return plan
    return replace(split_graph(quantize_graph(graph, quantization), draws), is_quantized=True)


def _verify(plan: Plan, plain: Plain) -> None:
    """Run a few passes of two images in one batch, which shows up any mixing of images or of passes."""
    pixels = plain.network.classifier.probe(2)
    windows = plain.masks.windows(4)[-1:]
    staged = replace(eager(plan, plain.masks, max_elements=1), chunking=Chunking(2, 2, windows))
    with unplannable_if_it_fails("its split graph fails"):
        planned = staged(pixels)
    expected = plain.run(pixels, windows)
    if disagreement(planned, expected) > TOLERANCES["float32"]:
        raise UnplannableError("its split graph does not give the same outputs as its own code")
