"""Run a network once with its known dropout left off, and record where it draws random numbers."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..loading.classifier import Classifier
from .masking import DROPOUT_FUNCTIONS, Draw, Masking

_IMAGES = 3
# These draw a number for each unit, as dropout does, but they drop nothing.
_NOT_DROPOUT = re.compile(r"rrelu|noise(?!.*drop)", re.IGNORECASE)


@dataclass(frozen=True)
class Site:
    """A place where a network draws random numbers."""

    module: str
    draw: Draw | None
    """None where our masks cannot replace the draw, as in alpha dropout, attention dropout or hand-written dropout."""
    is_dropout: bool = True


@dataclass
class Trace:
    log_probabilities: Tensor = field(init=False)
    sites: list[Site] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    """The modules with parameters of their own, in the order that they ran."""
    dropout_callers: set[str] = field(default_factory=set)
    """The modules that called a dropout function, whether or not it was on."""


def named_modules(network: nn.Module) -> dict[str, nn.Module]:
    return {name or "network": module for name, module in network.named_modules()}


@torch.no_grad()
def trace(classifier: Classifier) -> Trace:
    """Randomness of an unknown kind is found by watching torch's generator, which is seeded for the run."""
    result, modules = Trace(), named_modules(classifier.network)
    running, state = ["network"], torch.Generator().manual_seed(0).get_state()

    def notice_draw(is_dropout: bool = True) -> None:
        nonlocal state
        if not torch.equal(state, state := torch.get_rng_state()):
            result.sites.append(Site(running[-1], None, is_dropout))

    def enter(name: str) -> None:
        notice_draw()  # Scripted code is not seen call by call, so its draws show only at a module's edge.
        running.append(name)
        if next(modules[name].parameters(recurse=False), None) is not None:
            result.layers.append(name)

    def leave() -> None:
        notice_draw()
        running.pop()

    def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        notice_draw()
        if function in DROPOUT_FUNCTIONS and kwargs["p"] > 0:
            result.dropout_callers.add(running[-1])
        output = function(*args, **kwargs)
        # Stochastic depth draws one number for each image, or one for the whole batch.
        is_one_each = isinstance(output, Tensor) and output.shape[1:].numel() == 1 and output.numel() <= _IMAGES
        names = f"{getattr(function, '__name__', '')} {type(modules[running[-1]]).__name__}"
        notice_draw(not is_one_each and not _NOT_DROPOUT.search(names))
        return output

    pixels = classifier.probe(_IMAGES)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.set_rng_state(state)
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: enter(name), prepend=True))
                stack.enter_context(module.register_forward_hook(lambda *_: leave()))
        with Masking(_IMAGES, lambda _, draw: result.sites.append(Site(running[-1], draw))), _EveryCall(call):
            result.log_probabilities = classifier(pixels).log_softmax(-1)
    return result


class _EveryCall(TorchFunctionMode):
    def __init__(self, call: Callable[[Callable[..., Any], Any, Any], Any]) -> None:
        self._call = call

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})
