"""A refit, from a validation set to a stored version: fit, judge, store and swap."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from ...calibrators import Calibration, DataError, ValidationSet, run_trial
from ...calibrators.fitting.fitter import Method
from ...calibrators.fitting.holdout import Trial
from ...models.hardware import is_out_of_memory
from ..audit.figures import BIASED
from ..audit.labels import RecentLabels
from ..monitoring.drift import DriftMonitor
from ..served_model import ServedModel
from .active_version import ActiveVersion
from .compatibility import accept_file, check_same_source, claim_for_model, stamp
from .gate import Verdict, judge, judge_file
from .versions import NO_VERSION, Version

Activate: TypeAlias = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class FitOptions:
    method: Method
    approaches: Sequence[int] | None
    shift: bool
    per_class: bool


@dataclass(frozen=True)
class RefitResult:
    version: Version
    activated: bool
    trial: Trial | None = None


@dataclass(frozen=True)
class Refitter:
    model: ServedModel | None
    active: ActiveVersion
    drift: DriftMonitor
    device: torch.device

    def refit(self, source: ValidationSet | RecentLabels, options: FitOptions, activate: Activate) -> RefitResult:
        """Fit an uploaded validation set, or the audit sample's labels."""
        data = claim_for_model(source.data if isinstance(source, RecentLabels) else source, self.model)
        rival, over = self._rival(data, activate)
        trial = self._run_trial(data, options, rival)
        if isinstance(source, RecentLabels) and source.are_biased:
            verdict = Verdict(False, BIASED)
        else:
            verdict = judge(trial, data, rival, self.drift.recent(), from_audit=isinstance(source, RecentLabels))
        version, activated = self._store(stamp(trial.calibration, self.model), verdict, activate, over)
        return RefitResult(version, activated, trial)

    def adopt(self, calibration: Calibration, activate: Activate) -> RefitResult:
        """Store a fitted file. It brings no rows, so the gate judges only what the file says of itself."""
        calibration = accept_file(calibration, self.model)
        rival, over = self._rival(calibration, activate)
        return RefitResult(
            *self._store(calibration, judge_file(calibration, rival, self.drift.recent()), activate, over)
        )

    def _rival(self, given: ValidationSet | Calibration, activate: Activate) -> tuple[Version, int | None]:
        """The version to compare with, and the number that the store calls active at this moment."""
        self.active.refresh()
        over, rival = self.active.number_in_store, self.active.version
        if self.model is None:  # Then only the active version says which model the callers have.
            try:
                check_same_source(given, rival.calibration, f"version {rival.number}")
            except DataError as error:
                if activate == "auto":
                    remedy = "If the callers' model has changed, activate it regardless (activate=always)"
                    raise DataError(f"{error}. {remedy}") from None
                return NO_VERSION, over
        return rival, over

    def _run_trial(self, data: ValidationSet, options: FitOptions, rival: Version) -> Trial:
        try:
            return run_trial(data.to(self.device), **vars(options), rival=rival.calibration)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # The GPU is too full, so fit on the CPU. Outside the `except` block, the failed fit's tensors are freed.
        torch.cuda.empty_cache()
        return run_trial(data, **vars(options), rival=rival.calibration)

    def _store(
        self, calibration: Calibration, verdict: Verdict, activate: Activate, over: int | None
    ) -> tuple[Version, bool]:
        if activate == "auto":
            stored = self.active.store.add(calibration, verdict.reason, verdict.passed, over)
        else:
            asked = "activated on request" if activate == "always" else "kept inactive on request"
            stored = self.active.store.add(calibration, f"{asked}; {verdict.finding}", activate == "always")
        self.active.refresh()
        return stored


def parse_approaches(text: str | None) -> list[int] | None:
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= {"1", "2", "3"}:
        raise DataError("approaches must be some of 1, 2 and 3, with commas between, such as 1,3")
    return [int(name) for name in names]
