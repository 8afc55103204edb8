"""Fit maps to validation logits, starting each method from the result of a simpler one."""

import copy
import math
from dataclasses import replace
from typing import Literal, Self, TypeAlias, get_args

from torch import Tensor

from ..approaches import Approach
from ..errors import DataError
from ..maps import Map, Softplus, Temperature
from .learnable import check_fittable, check_related
from .objective import Objective
from .optimiser import Quadratic, Vector, minimise
from .parameterisations import (
    Search,
    shift_search,
    softplus_search,
    spline_search,
    straight_softplus,
    temperature_search,
)

MapMethod: TypeAlias = Literal["ts", "sp-1", "sp-u", "sp-ts", "spline"]
Method: TypeAlias = Literal["auto", MapMethod]
MAP_METHODS: tuple[MapMethod, ...] = get_args(MapMethod)
METHODS: tuple[Method, ...] = ("auto", *MAP_METHODS)
SOFTPLUS_METHODS: tuple[MapMethod, ...] = ("sp-1", "sp-u", "sp-ts")

# Tolerances are in nats of mean NLL, whose sampling noise is above 1e-3 for any validation set that fits in memory.
_TOLERANCE, _ROUGH_TOLERANCE = 1e-6, 1e-4
# Starts, knots and bounds come from about this many rows, spread over the data.
_SAMPLE_ROWS = 2048
# A rough fit reads at least this many rows, and about this many mistakes. A map has at most 8 parameters.
_ROUGH_ROWS, _ROUGH_MISTAKES = 2500, 200
# Two approaches pose much the same problem if their temperatures are within this factor of each other.
_ALIKE = 1.5
_CASES_OF_SP_U: tuple[MapMethod, ...] = ("sp-ts", "sp-1")


class Fitter:
    """Fits any map under any approach to float32 logits [N, L, C], and shares the work between those fits."""

    def __init__(self, logits: Tensor, labels: Tensor, *, is_part: bool = False) -> None:
        """`is_part` says that these are some rows of a set whose labels are already known to match its logits."""
        self._logits, self._labels = logits, labels
        self._tolerance, self._is_rough = _TOLERANCE, False
        self._objectives: dict[Approach, Objective] = {}
        self._fits: dict[tuple[Method, Approach], tuple[Map, float]] = {}
        check_fittable(self.equivalent_logits[:, 0], labels)
        if not is_part:
            check_related(self.equivalent_logits[:, 0], labels)

    @property
    def equivalent_logits(self) -> Tensor:
        """[N, 1, C]. Under approach 3, this single pass gives the same probabilities as all of the passes."""
        return self._objective(Approach.EQUIVALENT_LOGIT).operand.x

    def rough(self) -> Self:
        """A fitter for the same rows that gives up about 0.001 nats to be several times quicker.

        It stops sooner, tries fewer starts, and under approaches 1 and 2 reads only some of the rows of a large set.
        """
        rough = copy.copy(self)
        rough._tolerance, rough._is_rough, rough._fits = _ROUGH_TOLERANCE, True, {}
        rough._objectives = {Approach.EQUIVALENT_LOGIT: self._objective(Approach.EQUIVALENT_LOGIT)}
        return rough

    def fit(self, method: Method, approach: Approach, shift: bool = False) -> Map:
        if method not in MAP_METHODS:
            raise DataError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
        if shift and method not in SOFTPLUS_METHODS:
            raise DataError(f"the learned shift is for {', '.join(SOFTPLUS_METHODS)}, not {method}")
        if self._logits.shape[1] == 1 and approach is Approach.LOCATION_SHIFT:
            approach = Approach.DIRECT
        if not shift:
            return self._fit(method, approach)[0]
        inner = self._softplus_search(method, approach, self._softplus(method, approach))
        return self._solve(shift_search(inner, self._t(approach), self._sample(approach)[0]), approach)[0]

    def _fit(self, method: Method, approach: Approach) -> tuple[Map, float]:
        if (method, approach) not in self._fits:
            if method == "ts":
                found = self._fit_temperature(approach)
            elif method == "spline":
                found = self._solve(spline_search(self._t(approach), self._sample(approach)[1]), approach)
            else:
                found = self._fit_softplus(method, approach)
            self._fits[method, approach] = found
        return self._fits[method, approach]

    def _fit_temperature(self, approach: Approach) -> tuple[Map, float]:
        if approach is Approach.EQUIVALENT_LOGIT:
            # In a calibrated classifier, the best class leads the next by about three logits.
            best = self._sample(approach)[0][::16].topk(2).values
            guess = 3 / max((best[..., 0] - best[..., 1]).mean().item(), 1e-9)
        elif self._logits.shape[1] == 1:
            return self._fit("ts", Approach.EQUIVALENT_LOGIT)
        else:
            guess = self._t(Approach.EQUIVALENT_LOGIT)
        found = self._solve(temperature_search(guess), approach)
        if not 1 / 500 < found[0].max_slope / guess < 500:
            raise DataError(
                f"the temperature has no finite optimum under approach {approach}: the logits either say almost "
                f"nothing about the labels, or predict them almost perfectly. Check the labels, or use more and "
                f"harder rows"
            )
        return found

    def _fit_softplus(self, method: Method, approach: Approach) -> tuple[Map, float]:
        """The result is never worse than a special case of the method, since those are among the candidates."""

        def solve(start: Softplus) -> tuple[Map, float]:
            return self._solve(self._softplus_search(method, approach, start), approach)

        found = list(map(solve, self._softplus_starts(method, approach)))
        if method == "sp-ts":
            straight = straight_softplus(self._t(approach), self._objective(approach).operand.x.max().item())
            found.append((straight, self._fit("ts", approach)[1]))
        if method == "sp-u" and not self._is_rough:
            for special in _CASES_OF_SP_U:
                if self._fit(special, approach)[1] < min(nll for _, nll in found) - self._tolerance:
                    found += [solve(self._softplus(special, approach)), self._fit(special, approach)]
        return min(found, key=lambda each: each[1])

    def _softplus_starts(self, method: Method, approach: Approach) -> list[Softplus]:
        t, of_truth = self._t(approach), self._sample(approach)[1]
        if approach is not Approach.EQUIVALENT_LOGIT:
            # Approach 3 is L times cheaper to fit. Its optimum is a good start, once its centring is undone.
            near = self._softplus(method, Approach.EQUIVALENT_LOGIT)
            offset = of_truth.median() - self._sample(Approach.EQUIVALENT_LOGIT)[1].median()
            moved = replace(near, b=near.b + offset.item())
            # That fails where the passes are far apart, as the logits of an overconfident network are. Then the
            # approaches need very different temperatures, and the search also starts afresh.
            if 1 / _ALIKE < t / self._t(Approach.EQUIVALENT_LOGIT) < _ALIKE:
                return [moved]
            return [moved, *self._fresh_starts(method, approach)]
        return self._fresh_starts(method, approach)

    def _fresh_starts(self, method: Method, approach: Approach) -> list[Softplus]:
        t, of_truth = self._t(approach), self._sample(approach)[1]
        if method == "sp-ts":
            return [Softplus(0.5 * t, of_truth.quantile(0.9).item(), t)]
        if method == "sp-1":
            # The knee is placed so that the slope at a typical true class's logit is about T.
            odds = math.log(min(t, 0.95) / (1 - min(t, 0.95)))
            return [Softplus(0.2 * t, of_truth.median().item() + odds / (0.2 * t), 1.0)]
        specials = _CASES_OF_SP_U[:1] if self._is_rough else _CASES_OF_SP_U
        return [self._softplus(special, approach) for special in specials]

    def _softplus_search(self, method: Method, approach: Approach, start: Softplus) -> Search:
        t = self._t(approach)
        c = {"sp-1": 1.0, "sp-ts": t}.get(method)
        return softplus_search(t, self._sample(approach)[1].median().item(), c, start)

    def _solve(self, search: Search, approach: Approach) -> tuple[Map, float]:
        objective = self._objective(approach)
        rows = len(objective.labels)

        def evaluate(point: Vector) -> Quadratic:
            value, gradients = objective(search.build(point))
            gradients = gradients @ search.jacobian(point)
            gradient, information = gradients.mean(0), gradients.T @ gradients / rows
            if search.prior is None:
                return Quadratic(value, gradient, information)
            pull = search.prior @ point / rows
            return Quadratic(value + float(point @ pull) / 2, gradient + pull, information + search.prior / rows)

        point, value = minimise(evaluate, search.start, search.lower, search.upper, self._tolerance)
        return search.build(point), value

    def _t(self, approach: Approach) -> float:
        temperature, _ = self._fit("ts", approach)
        assert isinstance(temperature, Temperature)
        return temperature.t

    def _softplus(self, method: Method, approach: Approach) -> Softplus:
        softplus, _ = self._fit(method, approach)
        assert isinstance(softplus, Softplus)
        return softplus

    def _objective(self, approach: Approach) -> Objective:
        if approach not in self._objectives:
            rows = slice(None, None, self._rough_stride() if self._is_rough else 1)
            self._objectives[approach] = Objective(self._logits[rows], self._labels[rows], approach)
        return self._objectives[approach]

    def _rough_stride(self) -> int:
        mistakes = int((self.equivalent_logits[:, 0].argmax(1) != self._labels).sum())
        return max(1, min(len(self._labels) // _ROUGH_ROWS, mistakes // _ROUGH_MISTAKES))

    def _sample(self, approach: Approach) -> tuple[Tensor, Tensor]:
        """Some rows of the logits that the map acts on, and the logit of each of those rows' true class."""
        objective = self._objective(approach)
        stride = max(1, len(objective.labels) // _SAMPLE_ROWS)
        x = objective.operand.x[::stride, 0]
        return x, x.gather(1, objective.labels[::stride, None]).squeeze(1)
