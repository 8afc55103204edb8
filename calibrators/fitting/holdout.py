"""Measure a fit on held-out rows, beside the calibration that it would replace."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from ..approaches import Approach
from ..calibration import UNCALIBRATED, Calibration, HeldOut
from ..errors import DataError
from ..maps import IDENTITY
from ..quality import Figures, losses, measure
from ..recalibration import Recalibration
from ..suitability import allowed_approaches
from ..summaries import mean_and_error
from ..validation_set import ValidationSet
from .calibrate import calibrate
from .class_terms import fit_class_terms
from .fitter import Method
from .recalibrations import RecalibrationFitter

MIN_ROWS_TO_HOLD_OUT = 50

# All of these are in nats of mean NLL. A difference below the first does not matter, however surely it is measured.
_NEGLIGIBLE = 1e-3
_MAX_HEAD_START = 0.02
# Per-class terms are suggested if they lower the NLL by this share of it. They are tried on at most so many logits.
_WORTHWHILE_SHARE, _MAX_LOGITS_TO_TRY = 0.05, 2**21


@dataclass(frozen=True)
class Comparison:
    """The trial fit against its rival, row by row on the same held-out rows."""

    rival: Figures
    nll_change: float
    noise: float
    """Two standard errors of the change, plus an allowance for the rival's head start."""

    @property
    def is_worse(self) -> bool:
        return self.nll_change > max(self.noise, _NEGLIGIBLE)


@dataclass(frozen=True)
class Trial:
    calibration: Calibration
    """It is fitted on all rows, and carries the held-out figures."""
    comparisons: dict[Approach, Comparison]


def run_trial(
    data: ValidationSet,
    method: Method = "auto",
    approaches: Iterable[int] | None = None,
    *,
    shift: bool = False,
    per_class: bool = False,
    rival: Calibration = UNCALIBRATED,
) -> Trial:
    """Fit a calibration on all rows. Then repeat the fit on four fifths of them, and measure it on the rest."""
    if len(data) < MIN_ROWS_TO_HOLD_OUT:
        raise DataError(
            f"{len(data)} rows are too few: it takes {MIN_ROWS_TO_HOLD_OUT} to hold some out, and 1,000 to fit well"
        )
    calibration = calibrate(data, method, approaches, shift=shift, per_class=per_class, previous=rival.novelty)
    assert calibration.method != "none"
    fitted, held = data.split(seed=0)
    try:
        fitter = RecalibrationFitter(fitted.logits, fitted.labels, is_part=True)
        trials = [fitter.fit(calibration.method, approach, shift, per_class) for approach in calibration.maps]
    except DataError as error:
        raise DataError(f"there are too few rows to hold a fifth out: without that fifth, {error}") from None

    digest = data.digest()
    uncalibrated = Recalibration(Approach.EQUIVALENT_LOGIT, IDENTITY).score(held.logits).probabilities
    before, comparable = measure(uncalibrated, held.labels), allowed_approaches(data, rival.method, None)
    held_out, comparisons = {}, {}
    for trial in trials:
        approach, ours = trial.approach, trial.score(held.logits).probabilities
        held_out[approach] = HeldOut(len(held), before, after=measure(ours, held.labels))
        theirs, head_start = uncalibrated, 0.0
        if rival.method != "none" and approach in rival.maps and approach in comparable:
            opponent = rival.recalibration(approach)
            theirs = opponent.score(held.logits).probabilities
            head_start = _head_start(opponent.parameter_count + trial.parameter_count, len(data))
            if rival.data_digest == digest and _steps(rival) == _steps(calibration):
                # This refit repeats the rival's. The rival has seen every row, so compare the fit that has too.
                ours = calibration.recalibration(approach).score(held.logits).probabilities
        change, noise = _nll_change(ours, theirs, held.labels)
        comparisons[approach] = Comparison(measure(theirs, held.labels), change, noise + head_start)

    gain = None if per_class else _per_class_gain(fitter, trials[-1], held)
    figures = {"held_out": held_out, "data_digest": digest, "per_class_gain": gain}
    return Trial(calibration.model_copy(update=figures), comparisons)


def _nll_change(after: Tensor, before: Tensor, labels: Tensor) -> tuple[float, float]:
    """The change in mean NLL from one set of probabilities to another, and two standard errors of it."""
    change, error = mean_and_error(losses(after, labels) - losses(before, labels))
    return change, 2 * error


def _head_start(parameters: int, rows: int) -> float:
    """What an equally good rival can gain by having seen more rows than the trial fit, or the held-out rows themselves.

    With k parameters in the two fits, that is about χ²ₖ / rows nats. This is its mean plus two standard deviations.
    Priors hold a shift or per-class terms well below it, so without a cap they would let clearly worse fits pass.
    """
    return min((parameters + 2 * math.sqrt(2 * parameters)) / rows, _MAX_HEAD_START)


def _steps(calibration: Calibration) -> tuple[str, ...]:
    last = calibration.recalibration(calibration.choose(None))
    return calibration.method, last.map.kind, *(correction.kind for correction in last.corrections)


def _per_class_gain(fitter: RecalibrationFitter, trial: Recalibration, held: ValidationSet) -> float | None:
    """How much per-class terms would lower the held-out NLL, if that is clearly a lot."""
    some = slice(_MAX_LOGITS_TO_TRY // held.classes)
    terms = fit_class_terms(fitter.output(trial).log_probabilities[some], fitter.labels[some])
    before = trial.score(held.logits).probabilities
    after = replace(trial, corrections=(*trial.corrections, terms)).score(held.logits).probabilities
    change, noise = _nll_change(after, before, held.labels)
    return -change if -change > max(noise, _WORTHWHILE_SHARE * losses(before, held.labels).mean().item()) else None
