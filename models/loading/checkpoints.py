"""Find a network's weights in a checkpoint, under whatever keys and prefixes training left them."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..errors import ModelError
from .weight_files import read_weights

Weights: TypeAlias = dict[str, Tensor]

# DataParallel, torch.compile and the like wrap a module, or any submodule, and add these to the middle of its keys.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# Where a checkpoint holds several copies of the network, the first of these keys marks the one to use.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
_MAX_DEPTH = 8

log = logging.getLogger(__name__)


def load_weights(network: nn.Module, path: Path, key: str | None = None) -> None:
    """`key` is the card's `weights_key`, which chooses among several copies of the network."""
    tensors = dict(_flatten(read_weights(path)))
    if not tensors:
        raise ModelError(f"{path} holds no state dict; save the weights with torch.save(model.state_dict(), FILE)")
    wanted = network.state_dict()
    copies = _copies_by_prefix(tensors, wanted)
    if key is not None:
        copies = {prefix: copy for prefix, copy in copies.items() if f"{prefix}.".startswith(f"{key.rstrip('.')}.")}
        if not copies:
            raise ModelError(f"{path} has none of the network's weights under {key!r}; correct the card's weights_key")
    if whole := {prefix: copy for prefix, copy in copies.items() if not _problems(copy, wanted, ())}:
        prefix = _choose(whole, path)
    else:
        prefix = max(copies, key=lambda each: len(copies[each]), default="")
    weights = copies.get(prefix, {})

    # Keys beside the network's own may belong to a loss or a metric. They may also show that the network saved was
    # deeper than this one, which is an error: that is so if they are named like one of this network's own parts.
    used = {id(tensor) for copy in (weights, *whole.values()) for tensor in copy.values()}
    start = f"{prefix}." if prefix else ""
    extra = [name.removeprefix(start) for name in tensors if name.startswith(start) and id(tensors[name]) not in used]
    parts = {_part(name) for name in wanted}
    unexpected = [name for name in extra if _part(name) in parts or not whole]
    if problems := _problems(weights, wanted, unexpected):
        raise ModelError(f"{path} does not fit the architecture; check the card's [arguments]. {problems}")
    if extra:
        log.warning("Ignoring %d tensor(s) in %s that the network has no place for: %s", len(extra), path, extra[:5])
    network.load_state_dict(weights, strict=False)


def _flatten(content: Any, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in nested mappings, with the keys that lead to it joined by dots."""
    if isinstance(content, Mapping) and depth < _MAX_DEPTH:
        for key, value in content.items():
            if isinstance(value, Tensor):
                yield str(key), value
            yield from ((f"{key}.{name}", tensor) for name, tensor in _flatten(value, depth + 1))


def _copies_by_prefix(tensors: Weights, wanted: Collection[str]) -> dict[str, Weights]:
    """For each prefix, the network's own keys that are found under it."""
    own = {_WRAPPERS.sub("", name): name for name in wanted} | {name: name for name in wanted}
    copies: dict[str, Weights] = defaultdict(dict)
    for name, tensor in tensors.items():
        parts = name.split(".")
        for cut in range(len(parts)):
            rest = ".".join(parts[cut:])
            if found := own.get(rest) or own.get(_WRAPPERS.sub("", rest)):
                copy = copies[".".join(parts[:cut])]
                if rest == found or found not in copy:
                    copy[found] = tensor
    return dict(copies)


def _choose(copies: Mapping[str, Weights], path: Path) -> str:
    """Prefer the weights as they were trained to their moving average, and a usual key to an unusual one."""

    def rank(prefix: str) -> tuple[bool, list[int]]:
        keys = _WRAPPERS.sub("", f"{prefix}.").split(".")
        order = ("", *_USUAL_KEYS)
        return bool(_AVERAGED.search(prefix)), [order.index(key) if key in order else len(order) for key in keys]

    distinct: list[str] = []
    for prefix in sorted(copies, key=lambda each: (rank(each), len(each))):
        if not any(all(map(torch.equal, copies[prefix].values(), copies[seen].values())) for seen in distinct):
            distinct.append(prefix)
    best, *others = distinct
    if others and rank(others[0]) == rank(best):
        raise ModelError(f"{path} holds the network several times, under {distinct}; choose one with `weights_key`")
    for other in others:
        kind = "averaged (EMA) weights" if _AVERAGED.search(other) else "other weights"
        log.warning('%s also holds %s. To use those instead, put weights_key = "%s" in the card.', path, kind, other)
    return best


def _problems(weights: Weights, wanted: Mapping[str, Tensor], unexpected: Collection[str]) -> str:
    problems = {
        "missing": [name for name in wanted if name not in weights and not name.endswith("num_batches_tracked")],
        "unexpected": list(unexpected),
        "of another shape": [
            f"{name} {list(tensor.shape)} for {list(wanted[name].shape)}"
            for name, tensor in weights.items()
            if not nn.parameter.is_lazy(wanted[name]) and tensor.shape != wanted[name].shape
        ],
        "not finite": [name for name, tensor in weights.items() if tensor.isnan().any()],
    }
    return "; ".join(f"{len(names)} {kind}: {', '.join(names[:5])}" for kind, names in problems.items() if names)


def _part(name: str) -> str:
    """The top-level module that a key belongs to, without its number: layer3.0.weight is in "layer"."""
    return re.sub(r"\d+", "", _WRAPPERS.sub("", name).partition(".")[0])
