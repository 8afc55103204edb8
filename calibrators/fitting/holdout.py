"""Try a fit on held-out rows, beside the calibration that it would replace, before fitting it on all rows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..approaches import Approach
from ..calibration import UNCALIBRATED, Calibration, HeldOut, allowed_approaches, calibrate
from ..errors import DataError
from ..maps import IDENTITY, Map
from ..quality import Figures, losses, measure
from ..scores import recalibrate
from ..validation_set import ValidationSet
from .fitter import Fitter, Method

MIN_ROWS_TO_HOLD_OUT = 50

# Below this many nats of mean NLL a difference is of no consequence, however surely it is measured.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Comparison:
    """The trial fit against its rival, paired on the same held-out rows."""

    rival: Figures
    nll_change: float
    noise: float
    """Two standard errors of the change, plus what the rival could gain from having been fitted on these rows."""

    @property
    def is_worse(self) -> bool:
        return self.nll_change > max(self.noise, _NEGLIGIBLE)


@dataclass(frozen=True)
class Trial:
    calibration: Calibration
    """Fitted on all rows, and carrying the held-out figures."""
    comparisons: dict[Approach, Comparison]


def run_trial(
    data: ValidationSet,
    method: Method = "sp-ts",
    approaches: Iterable[int] | None = None,
    *,
    shift: bool = False,
    rival: Calibration = UNCALIBRATED,
) -> Trial:
    if len(data) < MIN_ROWS_TO_HOLD_OUT:
        raise DataError(
            f"{len(data)} rows are too few: it takes {MIN_ROWS_TO_HOLD_OUT} to hold some out; 1,000 fit well"
        )
    calibration = calibrate(data, method, approaches, shift=shift)
    fitted, held = data.split(seed=0)
    try:
        fitter = Fitter(fitted.logits, fitted.labels)
        maps = {approach: fitter.fit(method, approach, shift) for approach in calibration.maps}
    except DataError as error:
        raise DataError(f"there are too few rows to hold a fifth out, for in the rest {error}") from None

    comparable = allowed_approaches(data, rival.method, None)
    held_out, comparisons = {}, {}
    for approach, map_ in maps.items():
        rival_map = rival.maps.get(approach, IDENTITY) if approach in comparable else IDENTITY
        outcomes = {
            each: recalibrate(held.logits, each, approach).probabilities for each in {IDENTITY, map_, rival_map}
        }
        figures = {each: measure(outcome, held.labels) for each, outcome in outcomes.items()}
        change = losses(outcomes[map_], held.labels) - losses(outcomes[rival_map], held.labels)
        noise = 2 * change.std().item() / math.sqrt(len(held)) + _head_start(rival_map, max(rival.rows, len(data)))
        held_out[approach] = HeldOut(len(held), before=figures[IDENTITY], after=figures[map_])
        comparisons[approach] = Comparison(figures[rival_map], change.mean().item(), noise)
    return Trial(calibration.model_copy(update={"held_out": held_out, "data_digest": data.digest()}), comparisons)


def _head_start(rival: Map, rows: int) -> float:
    """Operators refit on the images that they fitted on before, and then only the trial fit has not seen these rows.

    With k parameters that is worth about χ²ₖ / rows nats to the rival; this is its mean and two standard deviations.
    """
    k = 0 if rival is IDENTITY else rival.parameter_count
    return (k + 2 * math.sqrt(2 * k)) / rows
