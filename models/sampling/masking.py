"""Run a network's own code with masks of our choosing in place of its dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The input ranks at which each function drops whole channels of a batch.
_CHANNEL_RANKS: dict[Callable[..., Any], tuple[int, ...]] = {
    F.dropout1d: (3,),
    F.dropout2d: (2, 3, 4),
    F.dropout3d: (5,),
}
DROPOUT_FUNCTIONS = (F.dropout, *_CHANNEL_RANKS)


@dataclass(frozen=True)
class Draw:
    """What one dropout call draws for one image."""

    kind: Literal["element", "channel"]
    rate: float
    shape: tuple[int, ...]


Chooser: TypeAlias = Callable[[int, Draw], Tensor | None]


class Masking(TorchFunctionMode):
    """Makes the i-th dropout call on a batch of `rows` multiply by `choose(i, draw)`, or do nothing if that is None.

    Dropout modules call the same functions, so this reaches modules and functional calls alike.
    """

    def __init__(self, rows: int, choose: Chooser) -> None:
        self._rows, self._choose, self._calls = rows, choose, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in DROPOUT_FUNCTIONS:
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
