"""The paper's protocol: every method under every approach, over seeded splits, against any number of OOD sets."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..approaches import Approach
from ..errors import DataError
from ..fitting.fitter import METHODS, SOFTPLUS_METHODS, Method
from ..fitting.recalibrations import RecalibrationFitter
from ..maps import IDENTITY, Map
from ..prediction import DEFAULT_POLICY, Policy
from ..quality import reliability
from ..recalibration import Recalibration
from ..scores import Scored
from ..suitability import allowed_approaches
from ..validation_set import UnlabelledSet, ValidationSet
from .decisions import Split, measure_decisions
from .figures import split_figures
from .results import DROPOUT_OFF, HELD_OUT, POINT, Evaluation, Result, Spread

_OOD_ROWS = 2000
# A whole refit takes much longer than a map, so the decisions come from the first few splits only: as many as it takes
# to test about this many rows, and at most this many splits.
_DECISION_ROWS, _DECISION_SPLITS = 4000, 5


class _Run(NamedTuple):
    """One method in one setting, on one split."""

    figures: dict[str, dict[str, float]]
    map: Map
    scores: dict[str, Tensor]
    confidence: Tensor
    correct: Tensor


def evaluate(
    data: ValidationSet,
    ood: Mapping[str, UnlabelledSet | Tensor] | None = None,
    *,
    methods: Sequence[Method] = METHODS,
    splits: int = 20,
    shift: bool = False,
    policy: Policy = DEFAULT_POLICY,
) -> Evaluation:
    """Each split fits on four fifths of the rows and tests on the rest, against up to 2,000 rows of each OOD set.

    An OOD set may be bare logits [N, L, C]. The decisions use `auto` if it is among the methods, or else the first.
    """
    if splits < 1 or not methods:
        raise DataError("an evaluation needs at least one split and one method")
    foreign = {name: UnlabelledSet(each) if isinstance(each, Tensor) else each for name, each in (ood or {}).items()}

    def split(seed: int) -> Split:
        return Split(*data.split(seed), {name: _sample(each, seed) for name, each in foreign.items()})

    refits = min(splits, _DECISION_SPLITS, math.ceil(5 * _DECISION_ROWS / len(data)))
    decisions = measure_decisions(map(split, range(refits)), _served_method(methods), policy)
    runs: dict[tuple[str, str], list[_Run]] = defaultdict(list)
    for seed in tqdm(range(splits), "evaluating", unit="split", disable=None):
        for setting, method, run in _runs(split(seed), methods, shift):
            runs[setting, method].append(run if seed == 0 else run._replace(scores={}))

    results = tuple(_result(*key, each) for key, each in runs.items())
    low, high = (bound.item() for bound in data.logits.aminmax())
    return Evaluation(len(data), data.passes, data.classes, splits, tuple(foreign), (low, high), results, decisions)


def _served_method(methods: Sequence[Method]) -> Method:
    return "auto" if "auto" in methods else methods[0]


def _runs(split: Split, methods: Sequence[Method], shift: bool) -> Iterator[tuple[str, str, _Run]]:
    labels = split.test.labels
    for read, settings in _settings(split.fitted):
        if (logits := read(split.fitted)) is None:
            continue
        fitter = RecalibrationFitter(logits, split.fitted.labels, is_part=True)
        named = {HELD_OUT: split.test, **split.ood}
        sets = {name: values for name, each in named.items() if (values := read(each)) is not None}
        before = _score(Recalibration(Approach.DIRECT, IDENTITY), sets)
        for setting, approach in settings.items():
            # Dropout off is not one of the paper's settings, and is there only to compare with the service's.
            wanted = [_served_method(methods)] if setting == DROPOUT_OFF else methods
            for method, fitted in _fits(fitter, split.fitted, approach, wanted, shift):
                after = before if method == "none" else _score(fitted, sets)
                confidence, predicted = after[HELD_OUT].probabilities.max(-1)
                scores = {name: each.scores.cpu() for name, each in after.items()}
                claims = confidence.cpu(), (predicted == labels).cpu()
                yield setting, method, _Run(split_figures(after, before, labels), fitted.map, scores, *claims)


def _settings(data: ValidationSet) -> Iterator[tuple[Callable[[UnlabelledSet], Tensor | None], dict[str, Approach]]]:
    """Each way to read logits [N, L, C] from a set, with the settings that use those logits and their approaches.

    The point setting takes the first pass alone, as the paper does. Approach 3 centres a single pass, which suits
    logits that have lost their offsets.
    """
    single = Approach.EQUIVALENT_LOGIT if data.lost_offsets else Approach.DIRECT
    yield lambda each: each.logits[:, :1].contiguous(), {POINT: single}
    if data.passes > 1:
        yield lambda each: each.logits, {f"approach {approach}": approach for approach in Approach}
        yield lambda each: None if each.dropout_off is None else each.dropout_off[:, None], {DROPOUT_OFF: single}


def _fits(
    fitter: RecalibrationFitter, data: ValidationSet, approach: Approach, methods: Sequence[Method], shift: bool
) -> Iterator[tuple[str, Recalibration]]:
    yield "none", Recalibration(approach, IDENTITY)
    for method in dict.fromkeys(methods):
        if approach in allowed_approaches(data, method, None):
            yield method, fitter.fit(method, approach)
            if shift and method in SOFTPLUS_METHODS:
                yield f"{method} + shift", fitter.fit(method, approach, shift=True)


def _score(recalibration: Recalibration, sets: Mapping[str, Tensor]) -> dict[str, Scored]:
    return {name: recalibration.score(logits) for name, logits in sets.items()}


def _sample(data: UnlabelledSet, seed: int) -> UnlabelledSet:
    return data.take(torch.from_numpy(np.random.default_rng(seed).permutation(len(data))[:_OOD_ROWS]))


def _result(setting: str, method: str, runs: Sequence[_Run]) -> Result:
    def spread(values: list[float]) -> Spread:
        return Spread(fmean(values), stdev(values) if len(values) > 1 else 0.0)

    figures = {
        where: {name: spread([run.figures[where][name] for run in runs]) for name in names}
        for where, names in runs[0].figures.items()
    }
    diagram = reliability(torch.cat([run.confidence for run in runs]), torch.cat([run.correct for run in runs]))
    return Result(setting, method, figures, runs[0].map, runs[0].scores, diagram)
