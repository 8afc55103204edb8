"""The paper's protocol: every method under every approach, over seeded splits, against any number of OOD sets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..approaches import Approach
from ..calibration import allowed_approaches
from ..fitting.fitter import METHODS, SOFTPLUS_METHODS, Fitter, Method
from ..maps import IDENTITY, Map
from ..quality import Bin, auroc, fpr_at_95_tpr, measure, reliability
from ..scores import SCORES, Scored, is_more_homogenous, recalibrate
from ..validation_set import ValidationSet

HELD_OUT = "held-out"
"""Where figures are kept by set, the name of the in-distribution test rows."""

_OOD_ROWS = 2000
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Spread:
    mean: float
    sd: float


@dataclass(frozen=True)
class Result:
    setting: str
    method: str
    figures: dict[str, dict[str, Spread]]
    """By set, then by name, over the splits."""
    map: Map
    """From the first split, like `scores`."""
    scores: dict[str, Tensor]
    reliability: tuple[Bin, ...]
    """Of every split's test rows together."""


@dataclass(frozen=True)
class Evaluation:
    rows: int
    passes: int
    classes: int
    splits: int
    ood: tuple[str, ...]
    logit_range: tuple[float, float]
    results: tuple[Result, ...]

    def as_json(self) -> dict[str, object]:
        def plain(figures: dict[str, Spread]) -> dict[str, object]:
            return {name: asdict(spread) for name, spread in figures.items()}

        results = [
            {
                "setting": result.setting,
                "method": result.method,
                **plain(result.figures[HELD_OUT]),
                "ood": {name: plain(result.figures[name]) for name in self.ood},
            }
            for result in self.results
        ]
        return {name: getattr(self, name) for name in ("rows", "passes", "classes", "splits")} | {"results": results}


def evaluate(
    data: ValidationSet,
    ood: Mapping[str, Tensor] | None = None,
    *,
    methods: Sequence[Method] = METHODS,
    splits: int = 20,
    shift: bool = False,
) -> Evaluation:
    """Each split fits on four fifths of the rows and tests on the rest, against up to 2,000 rows of each OOD set."""
    ood = ood or {}
    figures: dict[tuple[str, str], list[dict[str, dict[str, float]]]] = defaultdict(list)
    claims: dict[tuple[str, str], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    first: dict[tuple[str, str], tuple[Map, dict[str, Tensor]]] = {}
    for seed in tqdm(range(splits), "evaluating", unit="split", disable=None):
        fitted, test = data.split(seed)
        sets = {HELD_OUT: test.logits, **{name: _sample(logits, seed) for name, logits in ood.items()}}
        for setting, approach, passes, maps in _fits(fitted, methods, shift):
            outcomes = {
                method: {name: recalibrate(logits[:, :passes], map_, approach) for name, logits in sets.items()}
                for method, map_ in maps.items()
            }
            for method, outcome in outcomes.items():
                key = setting, method
                figures[key].append(_figures(outcome, outcomes["none"], test.labels))
                confidence, predicted = outcome[HELD_OUT].probabilities.max(-1)
                claims[key].append((confidence.cpu(), (predicted == test.labels).cpu()))
                first.setdefault(key, (maps[method], {name: each.scores.cpu() for name, each in outcome.items()}))

    results = tuple(Result(*key, _spreads(figures[key]), *first[key], _pooled(claims[key])) for key in figures)
    low, high = (bound.item() for bound in data.logits.aminmax())
    return Evaluation(len(data), data.passes, data.classes, splits, tuple(ood), (low, high), results)


def _fits(
    data: ValidationSet, methods: Sequence[Method], shift: bool
) -> Iterator[tuple[str, Approach, int, dict[str, Map]]]:
    """The point setting takes the first pass alone, as the paper does; centred, if only probabilities are at hand."""
    point = replace(data, logits=data.logits[:, :1].contiguous())
    settings = [
        (
            "point",
            Approach.EQUIVALENT_LOGIT if data.lost_offsets else Approach.DIRECT,
            Fitter(point.logits, data.labels),
            1,
        )
    ]
    if data.passes > 1:
        fitter = Fitter(data.logits, data.labels)
        settings += [(f"approach {approach}", approach, fitter, data.passes) for approach in Approach]
    for setting, approach, fitter, passes in settings:
        maps: dict[str, Map] = {"none": IDENTITY}
        for method in methods:
            if approach in allowed_approaches(data, method, None):
                maps[method] = fitter.fit(method, approach)
                if shift and method in SOFTPLUS_METHODS:
                    maps[f"{method} + shift"] = fitter.fit(method, approach, shift=True)
        yield setting, approach, passes, maps


def _sample(logits: Tensor, seed: int) -> Tensor:
    return logits[torch.from_numpy(np.random.default_rng(seed).permutation(len(logits))[:_OOD_ROWS])]


def _figures(after: dict[str, Scored], before: dict[str, Scored], labels: Tensor) -> dict[str, dict[str, float]]:
    figures = {}
    for name, outcome in after.items():
        change = outcome.scores[0] - before[name].scores[0]
        homogenised = is_more_homogenous(outcome.probabilities, before[name].probabilities)
        figures[name] = {
            "entropy_change": change.mean().item(),
            "entropy_fell": (change < -_ROUNDING).double().mean().item(),
            "homogenised": homogenised.double().mean().item(),
        }
        if name != HELD_OUT:
            for score, inside, outside in zip(SCORES, after[HELD_OUT].scores, outcome.scores, strict=True):
                figures[name][f"{score}_auroc"] = auroc(inside, outside)
                figures[name][f"{score}_fpr95"] = fpr_at_95_tpr(inside, outside)
    calibration = vars(measure(after[HELD_OUT].probabilities, labels))
    figures[HELD_OUT] |= {name: value for name, value in calibration.items() if name != "reliability"}
    return figures


def _pooled(claims: list[tuple[Tensor, Tensor]]) -> tuple[Bin, ...]:
    confidence, correct = zip(*claims, strict=True)
    return reliability(torch.cat(confidence), torch.cat(correct))


def _spreads(splits: list[dict[str, dict[str, float]]]) -> dict[str, dict[str, Spread]]:
    def spread(values: list[float]) -> Spread:
        return Spread(fmean(values), stdev(values) if len(values) > 1 else 0.0)

    return {
        where: {name: spread([split[where][name] for split in splits]) for name in figures}
        for where, figures in splits[0].items()
    }
