"""Choose an engine from an ordered list of candidates, each of which is checked before it is trusted."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..errors import ModelError
from ..hardware import is_out_of_memory
from ..sampling.masks import Masks
from ..sampling.samples import Samples
from .engine import Engine

Precision: TypeAlias = Literal["float32", "float16", "bfloat16", "int8"]

# A few timings are noisy, so a later candidate must be clearly faster to replace an earlier one.
_CLEARLY_FASTER = 0.85
# Outputs that happen to be nearly equal on the probe images would otherwise make any rounding look large.
_SMALLEST_SPREAD = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    name: str
    precision: Precision
    build: Callable[[Masks], Engine]
    tolerance: float
    """The largest `disagreement` with the reference that rounding can explain."""


class Chosen(NamedTuple):
    candidate: Candidate
    engine: Engine


def choose_engine(
    candidates: Sequence[Candidate], masks: Masks, reference: Engine, probe: Callable[[int], Tensor]
) -> Chosen:
    """Take the first precision in which a candidate is right, and the fastest of the right ones in that precision.

    So timing never decides the precision. `probe(count)` gives the images to check on.
    """
    expected = cache(lambda size: reference(probe(size)))
    problems = []
    for _, rivals in groupby(candidates, lambda candidate: candidate.precision):
        right = []
        for candidate in rivals:
            try:
                engine = candidate.build(masks)
                for size in engine.batch_sizes:
                    if (found := disagreement(engine(probe(size)), expected(size))) > candidate.tolerance:
                        raise ValueError(f"its answers are off by {found:.2g}, and {candidate.tolerance} is allowed")
            except Exception as error:  # An operator that a runtime lacks can show as any kind of exception.
                if is_out_of_memory(error):
                    raise
                problems.append(f"{candidate.name} in {candidate.precision}: {' '.join(str(error).split())[:300]}")
                log.warning("not using %s", problems[-1])
            else:
                right.append(Chosen(candidate, engine))
        if right:
            return _fastest(right, probe(1))
    raise ModelError(f"this engine cannot run the model; try --engine eager ({problems[-1]})")


def disagreement(samples: Samples, expected: Samples) -> float:
    """The root mean square error of the worst row of logits or features, relative to how much a row's values vary.

    Logits are compared as they are, since a calibration map sees the offsets that a softmax would hide.
    """
    errors = []
    for actual, wanted in zip(samples, expected, strict=True):
        if actual.shape != wanted.shape:
            return math.inf
        spread = wanted.var(-1, correction=0).mean().sqrt().clamp(min=_SMALLEST_SPREAD)
        errors.append((actual - wanted).square().mean(-1).sqrt().max() / spread)
    return torch.stack(errors).max().nan_to_num(math.inf).item()


def seconds(run: Callable[[], Samples]) -> float:
    """The best of up to five runs, or of as many as start within a fifth of a second."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.2:
        start = time.perf_counter()
        run().logits.cpu()  # Copying waits for a GPU to finish.
        times.append(time.perf_counter() - start)
    return min(times)


def _fastest(rivals: Sequence[Chosen], pixels: Tensor) -> Chosen:
    if len(rivals) == 1:
        return rivals[0]
    times = [seconds(partial(rival.engine, pixels)) for rival in rivals]
    return next(rival for rival, taken in zip(rivals, times, strict=True) if _CLEARLY_FASTER * taken <= min(times))
