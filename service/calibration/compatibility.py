"""The model that calibrations are for, and whether data or a calibration belongs to it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ...calibrators import Calibration, DataError, ValidationSet
from ...calibrators.calibration import check_shape, is_shift_invariant

if TYPE_CHECKING:
    from ...models.sampling.sampler import Sampler


@dataclass(frozen=True)
class Subject:
    """With `--model none` nothing is known of it, and everything suits."""

    name: str = "none"
    labels: tuple[str, ...] | None = None
    passes: int | None = None
    fingerprint: str | None = None
    emits_log_probabilities: bool = False

    @classmethod
    def of(cls, sampler: "Sampler") -> Self:
        model = sampler.model
        return cls(model.name, model.labels, sampler.passes, sampler.fingerprint, sampler.emits_log_probabilities)

    @property
    def classes(self) -> int | None:
        return None if self.labels is None else len(self.labels)

    @property
    def scope(self) -> str:
        """Its name in the store. Another count of passes keeps a calibration; going to or from one pass does not."""
        return "none" if self.fingerprint is None else f"{self.fingerprint}/{'single' if self.passes == 1 else 'multi'}"

    def check(self, given: ValidationSet | Calibration) -> None:
        assert given.passes is not None
        assert given.classes is not None
        check_shape(given.passes, given.classes, self.passes, self.classes, "this service")
        if self.fingerprint and given.fingerprint not in (None, self.fingerprint):
            raise DataError(
                f"the fingerprint is that of other weights, preprocessing or added dropout than {self.name}'s; run "
                f"`calibserve collect` with the model and options that are served"
            )

    def check_calibration(self, calibration: Calibration) -> None:
        if calibration.method == "none":
            raise DataError("this calibration has method none, so it holds no fit")
        self.check(calibration)
        invariant = all(is_shift_invariant(calibration.method, approach) for approach in calibration.maps)
        if self.fingerprint and calibration.normalised != self.emits_log_probabilities and not invariant:
            raise DataError(
                "only one of this model and the logits that were fitted ends in a log-softmax, so approaches 1 and 2 "
                "would be wrong; fit logits from `calibserve collect`"
            )
