"""Switch on a network's dropout, and nothing else."""

from collections.abc import Collection
from contextlib import ExitStack, suppress

import torch
import torch.nn.functional as F
from torch import nn

from ..errors import ModelError
from ..loading.classifier import Classifier
from .tracing import Site, Trace, named_modules, trace

REMEDIES = (
    "use --add-dropout head:0.2 to add dropout before its classifier (a heuristic, since it was not trained with it), "
    "or --no-dropout for ordinary single-pass recalibration"
)


def prepare_for_sampling(classifier: Classifier, added_rate: float | None, no_dropout: bool) -> list[Site]:
    """Leave the classifier ready to sample, and return the places where it draws random numbers."""
    if added_rate:
        add_head_dropout(classifier, added_rate)
    in_eval_mode = _trace_with(classifier, training=())
    if no_dropout:
        if other := [site.module for site in in_eval_mode.sites if site.draw is None]:
            raise ModelError(f"{other[0]} is random even in eval mode, so --no-dropout cannot switch it off")
        return []
    if not (sites := _switch_on_dropout(classifier, in_eval_mode)):
        raise ModelError(f"the network has no dropout, so all passes would be equal; {REMEDIES}")
    return sites


def _switch_on_dropout(classifier: Classifier, in_eval_mode: Trace) -> list[Site]:
    """Training mode is the only switch that reaches functional dropout, but it can also change much else.

    So we put just the modules that call dropout in training mode, and check that nothing else changed. If that misses
    dropout which a parent module calls only `if self.training`, we try every module but those with other randomness.
    """
    modules = named_modules(classifier.network)
    everything = {name for name, module in modules.items() if not _has_running_statistics(module)}
    choices, most = [in_eval_mode.dropout_callers], 0
    with suppress(Exception):  # Some networks cannot run in training mode at all, as they then expect labels.
        found = _trace_with(classifier, everything).sites
        dropout = [site.module for site in found if site.is_dropout]
        callers = _with_scripted_parts(classifier, dropout)
        choices = [callers, everything - {site.module for site in found if not site.is_dropout} | callers]
        most = len(dropout)

    sound: list[tuple[Collection[str], list[Site]]] = []
    for training in choices:
        if (sites := _sites_if_only_dropout_changes(classifier, training, in_eval_mode)) is not None:
            if len(sites) >= most:
                return sites
            sound.append((training, sites))
    if not sound:
        raise ModelError(
            "in training mode, which switches dropout on, a module with dropout also changes in other ways; make its "
            "dropout an nn.Dropout module, remove its other uses of `self.training`, or use --no-dropout"
        )
    return _trace_with(classifier, max(sound, key=lambda each: len(each[1]))[0]).sites


def _sites_if_only_dropout_changes(
    classifier: Classifier, training: Collection[str], in_eval_mode: Trace
) -> list[Site] | None:
    """Leaves the modules in `training` in training mode."""

    def other_randomness(run: Trace) -> list[Site]:
        return [site for site in run.sites if not site.is_dropout]

    try:
        run = without_dropout = _trace_with(classifier, training)
        # Masks cannot switch off dropout of an unknown kind, so its modules leave training mode for the comparison.
        if unknown := _with_scripted_parts(classifier, [site.module for site in run.sites if site.draw is None]):
            without_dropout = _trace_with(classifier, set(training) - unknown)
            _trace_with(classifier, training)
    except Exception:  # The user's code may raise anything.
        return None
    is_same = (
        other_randomness(run) == other_randomness(in_eval_mode)
        and run.layers == without_dropout.layers
        and without_dropout.log_probabilities.shape == in_eval_mode.log_probabilities.shape
        and torch.allclose(without_dropout.log_probabilities, in_eval_mode.log_probabilities, 1e-4, 1e-4, True)
    )
    return run.sites if is_same else None


@torch.no_grad()
def _trace_with(classifier: Classifier, training: Collection[str]) -> Trace:
    """Put just these modules in training mode, and trace a run. Any buffer that the run updates is restored."""
    classifier.eval()
    for name, module in named_modules(classifier.network).items():
        if name in training:
            module.training = True
    buffers = {name: buffer.clone() for name, buffer in classifier.named_buffers()}
    try:
        classifier.adapt()
        return trace(classifier)
    finally:
        for name, buffer in classifier.named_buffers():
            if name in buffers and buffer.shape == buffers[name].shape and not torch.equal(buffer, buffers[name]):
                buffer.copy_(buffers[name])


def _has_running_statistics(module: nn.Module) -> bool:
    return any(name.startswith("running_") for name, _ in module.named_buffers(recurse=False))


def _with_scripted_parts(classifier: Classifier, names: Collection[str]) -> set[str]:
    """A scripted module takes no hooks, so its draws are put down to the module that holds it."""
    modules = named_modules(classifier.network)
    inside = {part for name in set(names) for part in modules[name].modules()}
    return set(names) | {
        name
        for name, module in modules.items()
        if module in inside and isinstance(module, torch.jit.ScriptModule) and not _has_running_statistics(module)
    }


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
