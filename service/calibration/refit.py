"""The refit policy: what may become a version, and when it goes live."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import IO, Literal, TypeAlias

import torch

from ...calibrators import Calibration, DataError, ValidationSet, read_validation, run_trial
from ...calibrators.cores import use_cores
from ...calibrators.files.validation import Layout
from ...calibrators.fitting.fitter import Method
from ...calibrators.fitting.holdout import Trial
from .active_version import NO_VERSION, Active
from .compatibility import Subject
from .gate import judge
from .store import Store, Version

Activate: TypeAlias = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class Outcome:
    version: Version
    activated: bool
    trial: Trial | None = None


@dataclass(frozen=True)
class Refitter:
    subject: Subject
    store: Store
    active: Active
    device: torch.device
    threads: int
    max_bytes: int

    def read(self, file: IO[bytes], labels: IO[bytes] | None, layout: Layout | None) -> ValidationSet:
        use_cores(self.threads)
        subject = self.subject
        data = read_validation(file, labels, layout=layout, class_names=subject.labels, max_bytes=self.max_bytes)
        subject.check(data)
        if subject.fingerprint:  # Logits of the model's own form are taken for its own; the others lost something.
            own_form = data.normalised == subject.emits_log_probabilities
            if not own_form and not data.normalised:
                raise DataError("this model ends in a log-softmax, and these logits do not; use `calibserve collect`")
            data = replace(data, fingerprint=subject.fingerprint if own_form else None)
        try:
            return data.to(self.device)
        except torch.OutOfMemoryError:
            return data

    def refit(
        self, data: ValidationSet, method: Method, approaches: Sequence[int] | None, shift: bool, activate: Activate
    ) -> Outcome:
        use_cores(self.threads)
        self.active.refresh()
        rival = self._rival(data, activate)
        trial = run_trial(data, method, approaches, shift=shift, rival=rival.calibration)
        passed, verdict = judge(trial, rival.number)
        calibration = trial.calibration
        if self.subject.fingerprint:
            calibration = calibration.model_copy(update={"fingerprint": self.subject.fingerprint})
        if activate == "auto":
            version, activated = self.store.add(calibration, verdict, passed, over=rival.number)
        else:
            version, activated = self.store.add(calibration, f"activate={activate}; {verdict}", activate == "always")
        self.active.refresh()
        return Outcome(version, activated, trial)

    def adopt(self, calibration: Calibration, activate: Activate) -> Outcome:
        """Store a fitted file. It brings no rows, so there is nothing to compare it on."""
        self.subject.check_calibration(calibration)
        self._rival(calibration, activate)
        version, activated = self.store.add(calibration, "uploaded as a file, with no comparison", activate != "never")
        self.active.refresh()
        return Outcome(version, activated)

    def _rival(self, given: ValidationSet | Calibration, activate: Activate) -> Version:
        """With no model of our own, the active version is all that says which model the callers have."""
        rival = self.active.version
        fitted = rival.calibration
        if self.subject.fingerprint is None and fitted.classes is not None:
            names = tuple(map(str, range(fitted.classes)))
            try:
                Subject(f"version {rival.number}", names, fitted.passes, fitted.fingerprint).check(given)
            except DataError as error:
                if activate == "auto":
                    raise DataError(f"{error}. If the callers' model has changed, add activate=always") from None
                return NO_VERSION
        return rival


def parse_approaches(text: str | None) -> list[int] | None:
    if text is None:
        return None
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= {"1", "2", "3"}:
        raise DataError("approaches must be some of 1, 2 and 3, with commas between, such as 1,3")
    return [int(name) for name in names]
