"""A fitted calibration: what it holds, how it answers, and how it is saved."""

import codecs
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, model_validator
from torch import Tensor

from .approaches import Approach
from .backend import to_numpy
from .corrections import Correction
from .errors import DataError, describe_problems
from .files.atomic import atomic_write
from .files.checks import Array, Logits, as_logits, as_rows
from .fitting.fitter import MapMethod, Method
from .guarantees import AcceptRule, Guarantees
from .maps import IDENTITY, Map
from .novelty import Novelty
from .prediction import DEFAULT_POLICY, Policy, Prediction
from .profile import Profile
from .quality import Figures
from .recalibration import Recalibration
from .serving import score_logits
from .suitability import check_shape, is_shift_invariant

# This many of the validation rows' scores are kept, evenly spaced by rank, so a percentile is exact to 0.001.
REFERENCE_POINTS = 1000
_Quantiles = Annotated[tuple[FiniteFloat, ...], Field(min_length=1, max_length=REFERENCE_POINTS)]
_References = dict[Approach, tuple[_Quantiles, _Quantiles, _Quantiles]]
# A score this close to a reference ties with it. The same row can round differently in a fit and when it is served.
_ROUNDING = 1e-13

_FORMAT_1_FIELDS = {"maps", "classes", "passes", "rows", "normalised", "fingerprint", "data_digest", "held_out"}


@dataclass(frozen=True)
class HeldOut:
    """Figures on rows that a trial fit did not see: before any calibration, and after that fit."""

    rows: int
    before: Figures
    after: Figures


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Annotated[Literal[1, 2], AfterValidator(lambda _: 2)] = 2
    """Format 2 only adds fields, so a file of format 1 loads as format 2 with those fields empty."""
    method: Method | Literal["none"]
    chosen: MapMethod | None = None
    """The method of the maps, where `auto` chose it."""
    maps: Annotated[dict[Approach, Map], Field(min_length=1)]
    corrections: dict[Approach, tuple[Correction, ...]] = Field(default={}, repr=False)
    classes: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    passes: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    rows: Annotated[int, Field(ge=0, lt=2**31)] = 0
    normalised: bool = False
    """Whether it was fitted on log-probabilities."""
    fingerprint: str | None = None
    dropout_digest: str | None = None
    data_digest: str | None = None
    held_out: dict[Approach, HeldOut] = {}
    per_class_gain: FiniteFloat | None = None
    """How much per-class terms would have lowered the held-out NLL, where that is a lot."""
    references: _References = Field(default={}, repr=False)
    """Sorted scores of the validation rows, in the order of `SCORES`."""
    uncorrected_references: _References = Field(default={}, repr=False)
    """The same for the map alone, where there are corrections. Only `as_format_1` needs them."""
    novelty: Novelty | None = Field(default=None, repr=False)
    profile: Profile | None = Field(default=None, repr=False)
    guarantees: Guarantees | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.method != "none" and (None in (self.classes, self.passes) or set(self.references) != set(self.maps)):
            raise ValueError("a fitted calibration needs classes, passes, and references for each of its maps")
        if (self.method == "auto") != (self.chosen is not None):
            raise ValueError("method auto, and no other, needs the method that it chose")
        for scores in (*self.references.values(), *self.uncorrected_references.values()):
            if any(len(each) != len(scores[0]) or list(each) != sorted(each) for each in scores):
                raise ValueError("references must be sorted, and of one length")
        recalibrations = list(map(self.recalibration, self.maps))
        if self.guarantees:
            recalibrations.append(self.guarantees.scorer)
            if not self.novelty or not set(self.guarantees.right) == set(self.guarantees.set_sizes) == set(self.maps):
                raise ValueError("guarantees need a novelty detector, and their figures for each map")
        counts = [count for each in recalibrations for count in each.class_counts]
        if set(counts) - {self.classes} or (self.novelty and self.novelty.classes != self.classes):
            raise ValueError("a shift, per-class terms or the novelty detector is for another number of classes")
        return self

    @overload
    def predict(
        self, logits: Tensor, approach: int | None = None, *, features: Array | None = None, **policy: float
    ) -> Prediction[Tensor]: ...
    @overload
    def predict(
        self, logits: ArrayLike, approach: int | None = None, *, features: Array | None = None, **policy: float
    ) -> Prediction[NDArray[Any]]: ...
    def predict(
        self, logits: Array, approach: int | None = None, *, features: Array | None = None, **policy: float
    ) -> Prediction[Any]:
        """Recalibrate logits [N, L, C] or [N, C]. Other keywords set `max_error`, `coverage` and `ood_percentile`.

        Tensors give tensors on the same device, and anything else gives NumPy arrays.
        """
        checked = as_logits(logits)
        self.check(checked, self.choose(approach))
        activations = None if features is None else to_numpy(as_rows(features, "features"))
        if activations is not None and len(activations) != len(checked.values):
            raise DataError(f"there are {len(activations)} rows of features for {len(checked.values)} rows of logits")
        prediction = self.apply(to_numpy(checked.values), activations, Policy(approach, **policy))
        if not isinstance(logits, Tensor):
            return prediction
        given = {name: values for name, values in vars(prediction).items() if values is not None}
        return Prediction(**{name: torch.as_tensor(values, device=logits.device) for name, values in given.items()})

    def apply(
        self, logits: NDArray[Any], features: NDArray[Any] | None = None, policy: Policy = DEFAULT_POLICY
    ) -> Prediction[NDArray[Any]]:
        """Like `predict`, with no checks: for NumPy logits [N, L, C] that are known to suit this calibration."""
        approach = self.choose(policy.approach)
        rule = self.accept_rule(approach, policy, has_features=features is not None)
        served = score_logits(logits, self.recalibration(approach), self.guarantees, rule, policy.coverage)
        scores = served.entropy, served.variation_ratio, served.mutual_information
        if approach not in self.references:
            return Prediction(served.probabilities, *scores)
        tables = self._reference_tables[approach]
        ranks = [table.searchsorted(score) / len(table) for table, score in zip(tables, scores, strict=True)]
        novelty = self.novelty.percentile(logits, features, served.raw_entropy) if self.novelty else None
        flagged = (ranks[0] if novelty is None else novelty) > policy.ood_percentile
        return Prediction(
            served.probabilities,
            *scores,
            entropy_percentile=ranks[0],
            variation_ratio_percentile=ranks[1],
            mutual_information_percentile=ranks[2],
            novelty_percentile=novelty,
            flagged=flagged,
            accepted=None if served.sure is None else served.sure & ~flagged,
            prediction_set=served.prediction_set,
        )

    def recalibration(self, approach: Approach) -> Recalibration:
        return Recalibration(approach, self.maps[approach], self.corrections.get(approach, ()), self.method == "auto")

    def accept_rule(self, approach: Approach, policy: Policy, has_features: bool = True) -> AcceptRule:
        """The bound depends on which detector flags the images, and the feature detector needs their features."""
        by_features = has_features and self.novelty is not None and self.novelty.kind == "features"
        feature_rows = self.novelty.reference_rows if by_features and self.novelty else None
        return AcceptRule(approach, policy.max_error, policy.ood_percentile, feature_rows)

    def choose(self, approach: int | None) -> Approach:
        """The approach asked for, if it was fitted. The default is the highest that was."""
        if approach is None:
            return max(self.maps)
        if approach not in self.maps:
            cause = "it was fitted on probabilities, which suit no other" if self.normalised else "no other was fitted"
            raise DataError(
                f"this calibration has no approach {approach}, only {', '.join(map(str, self.maps))}: {cause}; use one "
                f"of those, or refit on raw logits with approach {approach}"
            )
        return Approach(approach)

    def check(self, logits: Logits, approach: Approach) -> None:
        """Refuse logits of another kind than those that were fitted."""
        _, passes, classes = logits.values.shape
        check_shape(passes, classes, self.passes, self.classes, "the calibration")
        if logits.normalised != self.normalised and not is_shift_invariant(self.method, approach):
            forms = ("raw logits", "probabilities or their logarithms")
            raise DataError(
                f"these are {forms[logits.normalised]}, and {self.method} under approach {approach} holds only for the "
                f"{forms[self.normalised]} that it was fitted on; send those, or use approach 3"
            )

    def as_format_1(self) -> str:
        """The nearest JSON that a release which reads only format 1 can serve: the maps, with no corrections."""
        references = self.references | self.uncorrected_references
        older = self.model_copy(update={"format": 1, "method": self.chosen or self.method, "references": references})
        return older.model_dump_json(include={"format", "method", "references", *_FORMAT_1_FIELDS})

    def save(self, path: str | PathLike[str]) -> None:
        with atomic_write(path) as file:
            file.write(self.model_dump_json().encode() + b"\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        return cls.parse(Path(path).read_bytes())

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            problems = describe_problems(error.errors())
            raise DataError(f"not a calibration that `calibserve fit -o` wrote: {problems}") from None

    @cached_property
    def _reference_tables(self) -> dict[Approach, NDArray[np.float64]]:
        return {approach: np.array(scores) + _ROUNDING for approach, scores in self.references.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calibration) and self.model_dump() == other.model_dump()


UNCALIBRATED = Calibration(method="none", maps=dict.fromkeys(Approach, IDENTITY))
