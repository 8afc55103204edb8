"""Fit maps to validation logits, each method starting from the simpler ones."""

import math
from dataclasses import replace
from typing import Literal, TypeAlias, get_args

from torch import Tensor

from ..approaches import Approach
from ..errors import DataError
from ..maps import Map, Softplus, Temperature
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

Method: TypeAlias = Literal["ts", "sp-1", "sp-u", "sp-ts", "spline"]
METHODS: tuple[Method, ...] = get_args(Method)
SOFTPLUS_METHODS: tuple[Method, ...] = ("sp-1", "sp-u", "sp-ts")

MIN_ROWS_TO_FIT = 30

# In nats of mean NLL. The sampling noise of that mean is above 1e-3 for any validation set that fits in memory.
_TOLERANCE = 1e-6
# Starts, knots and bounds are read off this many rows, spread over the data.
_SAMPLE_ROWS = 2048


class Fitter:
    """Fits any method under any approach to float32 logits [N, L, C], and shares the work between them."""

    def __init__(self, logits: Tensor, labels: Tensor) -> None:
        self._logits, self._labels = logits, labels
        self._objectives: dict[Approach, Objective] = {}
        self._fits: dict[tuple[Method, Approach], tuple[Map, float]] = {}
        _check_learnable(self._objective(Approach.EQUIVALENT_LOGIT).operand.x.squeeze(1), labels)

    def fit(self, method: Method, approach: Approach, shift: bool = False) -> Map:
        if method not in METHODS:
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
            # A calibrated classifier's best class leads the next by about three logits.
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
                f"nothing about the labels, or all but decide them. Check the labels, or use more and harder rows"
            )
        return found

    def _fit_softplus(self, method: Method, approach: Approach) -> tuple[Map, float]:
        starts = self._softplus_starts(method, approach)
        found = [self._solve(self._softplus_search(method, approach, start), approach) for start in starts]
        if method != "sp-1":
            straight = straight_softplus(self._t(approach), self._objective(approach).operand.x.max().item())
            found.append((straight, self._fit("ts", approach)[1]))
        return min(found, key=lambda each: each[1])

    def _softplus_starts(self, method: Method, approach: Approach) -> list[Softplus]:
        t, of_truth = self._t(approach), self._sample(approach)[1]
        if approach is not Approach.EQUIVALENT_LOGIT:
            # Approach 3 is L times cheaper, and its optimum is close once the knee is moved by the centring.
            near = self._softplus(method, Approach.EQUIVALENT_LOGIT)
            offset = of_truth.median() - self._sample(Approach.EQUIVALENT_LOGIT)[1].median()
            return [replace(near, b=near.b + offset.item())]
        if method == "sp-ts":
            return [Softplus(0.5 * t, of_truth.quantile(0.9).item(), t)]
        if method == "sp-1":
            # A knee placed so that the slope among the deciding logits is about T.
            odds = math.log(min(t, 0.95) / (1 - min(t, 0.95)))
            return [Softplus(0.2 * t, of_truth.median().item() + odds / (0.2 * t), 1.0)]
        return [self._softplus("sp-ts", approach), self._softplus("sp-1", approach)]

    def _softplus_search(self, method: Method, approach: Approach, start: Softplus) -> Search:
        t = self._t(approach)
        c = {"sp-1": 1.0, "sp-ts": t}.get(method)
        return softplus_search(t, self._sample(approach)[1].median().item(), c, start)

    def _solve(self, search: Search, approach: Approach) -> tuple[Map, float]:
        objective, rows = self._objective(approach), len(self._labels)

        def evaluate(point: Vector) -> Quadratic:
            value, gradients = objective(search.build(point))
            gradients = gradients @ search.jacobian(point)
            gradient, information = gradients.mean(0), gradients.T @ gradients / rows
            if search.prior is None:
                return Quadratic(value, gradient, information)
            pull = search.prior @ point / rows
            return Quadratic(value + float(point @ pull) / 2, gradient + pull, information + search.prior / rows)

        point, value = minimise(evaluate, search.start, search.lower, search.upper, _TOLERANCE)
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
            self._objectives[approach] = Objective(self._logits, self._labels, approach)
        return self._objectives[approach]

    def _sample(self, approach: Approach) -> tuple[Tensor, Tensor]:
        """Some rows of what the map acts on, and their true classes' entries."""
        stride = max(1, len(self._labels) // _SAMPLE_ROWS)
        x = self._objective(approach).operand.x[::stride, 0]
        return x, x.gather(1, self._labels[::stride, None]).squeeze(1)


def _check_learnable(h: Tensor, labels: Tensor) -> None:
    """Refuse data on which the likelihood has no optimum worth having. `h` is centred, [N, C]."""
    rows, classes = h.shape
    if rows < MIN_ROWS_TO_FIT:
        raise DataError(
            f"{rows} rows are too few to fit: it takes at least {MIN_ROWS_TO_FIT}, and a good fit about 1,000"
        )
    of_truth = h.gather(1, labels[:, None]).squeeze(1)
    accuracy = (of_truth == h.amax(1)).float().mean().item()
    # Were the labels shuffled, a true class's logit would on average be that class's mean logit.
    excess = of_truth - h.mean(0)[labels]
    if not excess.any():
        raise DataError("every row has the same logits, so they say nothing about the labels")
    if accuracy == 1:
        raise DataError(
            "every row is classified correctly, so the best temperature is infinite; fit on held-out images, not "
            "training ones, and on enough of them to include mistakes"
        )
    if labels.min() == labels.max():
        raise DataError(f"every label is {int(labels[0])}; a calibration needs rows from several classes")
    standard_errors = (excess.mean() / excess.std()).item() * math.sqrt(rows)
    if standard_errors < 3.5 or accuracy < 1 / classes + 0.02:
        raise DataError(
            f"the labels look unrelated or opposed to the logits: accuracy is {accuracy:.1%}, and chance is "
            f"{1 / classes:.1%}. Check that rows and labels are in one order, and that classes are numbered as the "
            f"model numbers them" + (" (no label is 0: they look 1-based)" if labels.min() == 1 else "")
        )
