"""Find the logits among the things that a network returns."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ..errors import ModelError

OutputKey: TypeAlias = int | str
"""A position in a tuple, or a name in a mapping, a named tuple or a dataclass."""


def main_output(returned: Any) -> Tensor:
    """The output called `logits`, or else the first."""
    outputs = _by_key(returned)
    output = outputs.get(_default_key(outputs))
    if not isinstance(output, Tensor):
        raise ModelError("the network must return logits: as a tensor, or in a tuple or a mapping")
    return output


def as_matrix(output: Tensor, images: int) -> Tensor:
    """[images, outputs], from a tensor that may have more or fewer axes of length 1."""
    if output.ndim < 2 and (images == 1 or output.numel() == images):
        return output.reshape(images, -1)
    if not _has_a_row_each(output, images):
        raise ModelError(f"for {images} images the network returns {list(output.shape)}, not [{images}, classes]")
    return output if output.ndim == 2 else output.flatten(1)


def choose_output(returned: Any, images: int, asked: OutputKey | None, classes: int | None) -> OutputKey | None:
    """The key of the logits in what a run with gradients returned, or None if `main_output` finds them as it is.

    `asked` is the card's `output`, and `classes` is the class count that the card suggests, if any.
    """
    outputs = _by_key(returned)
    if isinstance(asked, int) and -len(outputs) <= asked < len(outputs):
        asked = list(outputs)[asked]
    if asked is not None and not isinstance(outputs.get(asked), Tensor):
        raise ModelError(f"the card's `output` is {asked!r}, and the network's outputs are {list(outputs)}")
    if asked is None and len(outputs) > 1 and "logits" not in outputs:
        asked = _recognise_logits(outputs, images, classes)
    return None if asked == _default_key(outputs) else asked


def select_output(network: nn.Module, key: OutputKey) -> None:
    """Make the network return just that output from now on."""
    network.register_forward_hook(lambda _, __, returned: _by_key(returned).get(key, returned))


class _Candidate(NamedTuple):
    key: OutputKey
    width: int
    weights: frozenset[int]
    """Identifies the weight matrices that the output was computed from."""

    def may_yield_to(self, other: "_Candidate") -> bool:
        """Whether there is reason to think that `other`, and not this output, is the logits."""
        if self.weights == other.weights:  # One is made from the other, as a confidence is made from the logits.
            return self.width < other.width
        if self.weights < other.weights or other.weights < self.weights:  # Features come before the last layer.
            return self.weights < other.weights
        return self.width > other.width > 1  # Of two separate heads, the wider one is often an embedding.


def _recognise_logits(outputs: Mapping[OutputKey, Any], images: int, classes: int | None) -> OutputKey | None:
    candidates = [
        _Candidate(key, output.numel() // images, _weights_behind(output))
        for key, output in outputs.items()
        if isinstance(output, Tensor) and output.is_floating_point() and _has_a_row_each(output, images)
    ]
    if not candidates:
        return None
    first, *others = [each for each in candidates if max(each.width, 2) == classes] or candidates
    if any(first.may_yield_to(other) for other in others):
        listed = ", ".join(f"`output = {each.key!r}` ({each.width} values an image)" for each in (first, *others))
        raise ModelError(f"the network has several outputs; say in the card which is the logits, with one of {listed}")
    return first.key


def _weights_behind(output: Tensor) -> frozenset[int]:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return frozenset(id(node.variable) for node in seen if hasattr(node, "variable") and node.variable.ndim > 1)


def _has_a_row_each(output: Tensor, images: int) -> bool:
    return output.ndim > 0 and output.shape[0] == images and sum(size != 1 for size in output.shape[1:]) <= 1


def _by_key(returned: Any) -> dict[OutputKey, Any]:
    if isinstance(returned, Mapping):
        return dict(returned)
    if hasattr(returned, "_asdict"):
        return dict(returned._asdict())
    if is_dataclass(returned):
        return {name: getattr(returned, name) for name in returned.__dataclass_fields__}
    return dict(enumerate(returned if isinstance(returned, tuple | list) else [returned]))


def _default_key(outputs: Mapping[OutputKey, Any]) -> OutputKey:
    return "logits" if "logits" in outputs else next(iter(outputs), 0)
