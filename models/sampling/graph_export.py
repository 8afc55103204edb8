"""Turn a network into a flat graph of operators, which can then be rewritten and split."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.fx import GraphModule

from ..hardware import is_out_of_memory
from .features import FeatureTaps
from .graph_rewrites import fold_batch_norms, free_layout, name_layers


class UnplannableError(Exception):
    """This network must run on the plain path, for the reason given."""


def export_graph(network: FeatureTaps) -> GraphModule:
    """The graph takes a batch of any size, and has its BatchNorms folded."""
    logging.getLogger("torch.fx.experimental.symbolic_shapes").setLevel(logging.CRITICAL)
    with unplannable_if_it_fails("torch.export failed"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        batch = {0: torch.export.Dim.DYNAMIC}
        module = torch.export.export(network, (network.classifier.probe(3),), dynamic_shapes=(batch,)).module()
    free_layout(module)
    name_layers(module)
    fold_batch_norms(module)
    module.recompile()
    return module


@contextmanager
def unplannable_if_it_fails(what: str) -> Iterator[None]:
    """The user's code may raise anything. Running out of memory is the one failure that is not the network's fault."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        first_line, _, _ = str(error).strip().partition("\n")
        raise UnplannableError(f"{what}: {first_line[:200]}") from error
