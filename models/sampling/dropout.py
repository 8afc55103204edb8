"""Switch a network's dropout on, find where it is, and run the plain network under masks of our choosing."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import ModelError
from ..loading.classifier import Classifier

# The input ranks at which each function drops whole channels of a batch.
_CHANNEL_RANKS: dict[Callable[..., Any], tuple[int, ...]] = {
    F.dropout1d: (3,),
    F.dropout2d: (2, 3, 4),
    F.dropout3d: (5,),
}


@dataclass(frozen=True)
class Draw:
    """What one dropout call draws for one image."""

    kind: Literal["element", "channel"]
    rate: float
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Site:
    module: str
    draw: Draw | None
    """None for randomness of another kind, such as alpha dropout or stochastic depth."""


Chooser: TypeAlias = Callable[[int, Draw], Tensor | None]


class Masking(TorchFunctionMode):
    """Within it, the i-th dropout call on a batch of `rows` multiplies by `choose(i, draw)`; None leaves it off.

    Modules call these same functions, so this reaches modules and functional calls alike.
    """

    def __init__(self, rows: int, choose: Chooser) -> None:
        self._rows, self._choose, self._calls = rows, choose, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.dropout and func not in _CHANNEL_RANKS:
            return func(*args, **kwargs)
        x, rate = args[0], kwargs["p"]
        if not kwargs["training"] or rate == 0:
            return x
        if x.ndim < 2 or len(x) != self._rows or (func is not F.dropout and x.ndim not in _CHANNEL_RANKS[func]):
            return func(*args, **kwargs)
        if func is F.dropout:
            draw = Draw("element", float(rate), tuple(x.shape[1:]))
        else:
            draw = Draw("channel", float(rate), (x.shape[1], *[1] * (x.ndim - 2)))
        mask = self._choose(self._calls, draw)
        self._calls += 1
        return x if mask is None else x.mul_(mask) if kwargs["inplace"] else x * mask


def switch_on(network: nn.Module) -> None:
    """Training mode is the only switch that reaches functional dropout. Running statistics stay frozen."""
    for module in network.modules():
        module.training = not any(name.startswith("running_") for name, _ in module.named_buffers(recurse=False))


@torch.no_grad()
def find_sites(classifier: Classifier) -> list[Site]:
    """Every source of randomness in a run on the CPU, in order. A kind that we do not know shows in the generator."""
    sites: list[Site] = []
    running = ["network"]
    state = torch.get_rng_state()

    def notice_other_draws() -> None:
        nonlocal state
        if not torch.equal(state, state := torch.get_rng_state()):
            sites.append(Site(running[-1], None))

    def enter(name: str) -> None:
        notice_other_draws()
        running.append(name or "network")

    def leave() -> None:
        notice_other_draws()
        running.pop()

    with ExitStack() as hooks:
        for name, module in classifier.network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: enter(name), prepend=True))
                hooks.enter_context(module.register_forward_hook(lambda *_: leave()))
        with Masking(3, lambda _, draw: sites.append(Site(running[-1], draw))):
            classifier(classifier.probe(3))
    notice_other_draws()
    return sites


def parse_added_dropout(text: str) -> float:
    place, _, rate = text.partition(":")
    try:
        if place == "head" and 0 < float(rate) < 1:
            return float(rate)
    except ValueError:
        pass
    raise ModelError(f"--add-dropout takes head:RATE with a rate between 0 and 1, such as head:0.2, not {text!r}")


@torch.no_grad()
def add_head_dropout(classifier: Classifier, rate: float) -> None:
    """Put dropout before the last linear or convolutional layer to run. Parameter names stay as they are."""
    ran: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in classifier.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                hooks.enter_context(module.register_forward_pre_hook(lambda layer, _: ran.append(layer)))
        classifier.eval()(classifier.probe(2))
    if not ran:
        raise ModelError("--add-dropout found no Linear or Conv2d layer to put dropout before")
    ran[-1].register_forward_pre_hook(lambda layer, inputs: F.dropout(inputs[0], rate, layer.training))


REMEDIES = (
    "use --add-dropout head:0.2 to add dropout before its classifier (a heuristic, since it was not trained so), or "
    "--no-dropout for ordinary single-pass recalibration"
)


def prepare_for_sampling(classifier: Classifier, added_rate: float | None, no_dropout: bool) -> list[Site]:
    """Leave the classifier ready to sample, and return its sites."""
    if added_rate:
        add_head_dropout(classifier, added_rate)
    classifier.eval().skip_any_softmax()
    if no_dropout:
        if other := [site.module for site in find_sites(classifier) if site.draw is None]:
            raise ModelError(f"{other[0]} is random even in eval mode, so --no-dropout cannot switch it off")
        return []

    def without_dropout() -> Tensor:
        with Masking(2, lambda *_: None):
            logits: Tensor = classifier(classifier.probe(2))
        return logits.log_softmax(-1)

    in_eval_mode = without_dropout()
    switch_on(classifier)
    classifier.skip_any_softmax()
    if not (sites := find_sites(classifier)):
        raise ModelError(f"the network has no dropout, so all passes would be equal; {REMEDIES}")
    if all(site.draw for site in sites) and not torch.allclose(without_dropout(), in_eval_mode, 1e-4, 1e-4, True):
        raise ModelError(
            "in training mode, which switches dropout on, the network changes in more than its dropout and BatchNorm; "
            "remove its other uses of `self.training`, or use --no-dropout"
        )
    return sites
