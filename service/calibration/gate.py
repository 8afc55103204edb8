"""The gate: whether a new calibration may go live without a person's say."""

from dataclasses import dataclass

from ...calibrators import Calibration, ValidationSet
from ...calibrators.fitting.holdout import Trial
from .resemblance import RecentTraffic, find_mismatch
from .versions import Version

# With fewer rows, sampling error can leave a fit with an ECE above 5%. docs/gate.md has the measurements.
MIN_DISTINCT_ROWS = 200

_OVERRIDE = "To use it anyway, activate it with POST /admin/calibrations/VERSION/activate, or send activate=always"


@dataclass(frozen=True)
class Verdict:
    passed: bool
    finding: str
    """What was gained, or what is wrong. It completes the sentence "The new calibration is …"."""

    @property
    def reason(self) -> str:
        return self.finding if self.passed else f"{self.finding}. {_OVERRIDE}"


def judge(
    trial: Trial, data: ValidationSet, active: Version, traffic: RecentTraffic | None, *, from_audit: bool = False
) -> Verdict:
    """Judge a fit to `data`, whose trial had the active version as its rival."""
    new, is_worse = trial.calibration, any(each.is_worse for each in trial.comparisons.values())
    fault = (
        _lost_approaches(new, active)
        or _too_few_rows(new)
        or (_held_out_change(trial, active) if is_worse else None)
        # The audit sample is drawn at random from the whole fleet's traffic, so it resembles that by construction.
        or (None if from_audit else _unlike_rows(new, data, active, traffic))
    )
    return Verdict(fault is None, fault or _held_out_change(trial, active))


def judge_file(new: Calibration, active: Version, traffic: RecentTraffic | None) -> Verdict:
    """Judge an uploaded calibration. It brings no rows, so it is refused only for what the file itself shows."""
    fault = _lost_approaches(new, active) or _too_few_rows(new) or _unlike_rows(new, None, active, traffic)
    return Verdict(fault is None, fault or "uploaded as a file, which has no rows to compare its fit on")


def _lost_approaches(new: Calibration, active: Version) -> str | None:
    if active.number is None:
        return None
    if lost := sorted(active.calibration.maps.keys() - new.maps.keys()):
        names = f"approach{'es' * (len(lost) > 1)} {' and '.join(map(str, lost))}"
        remedy = "raw logits rather than probabilities" if new.normalised else "all of its approaches"
        return f"missing {names}, which callers of version {active.number} may be using; refit with {remedy}"
    if (default := new.choose(None)) != (old := active.calibration.choose(None)):
        return f"a change of the default approach from {old} to {default}, which callers would not be told of"
    return None


def _too_few_rows(new: Calibration) -> str | None:
    distinct = new.rows if new.profile is None else new.profile.distinct_rows
    if distinct >= MIN_DISTINCT_ROWS:
        return None
    count = f"{new.rows:,}" if distinct == new.rows else f"its {new.rows:,} repeat each other, and count as {distinct}"
    return f"fitted on too few distinct rows to trust ({count}); it takes {MIN_DISTINCT_ROWS}, and 1,000 fit well"


def _unlike_rows(
    new: Calibration, data: ValidationSet | None, active: Version, traffic: RecentTraffic | None
) -> str | None:
    mismatch = new.profile and find_mismatch(new.profile, data, active, traffic)
    return f"fitted on rows unlike {mismatch}" if mismatch else None


def _held_out_change(trial: Trial, active: Version) -> str:
    """How NLL changed under the default approach, or under one for which it got worse."""
    worse = [approach for approach, each in trial.comparisons.items() if each.is_worse]
    approach = max(worse or trial.comparisons)
    comparison, rival = trial.comparisons[approach], f"version {active.number}" if active.number else "uncalibrated"
    before, after = comparison.rival.nll, comparison.rival.nll + comparison.nll_change
    figures = f"from {before:.3f} to {after:.3f} on held-out rows under approach {approach}"
    if worse:
        return f"worse than {rival}: NLL rose {figures}"
    if comparison.nll_change < -comparison.noise:
        return f"better than {rival}: NLL fell {figures}"
    return f"no worse than {rival}: NLL went {figures}, which is within the noise of {comparison.noise:.3f}"
