"""A fitted calibration: a map for each approach, what it was fitted for, and where validation rows scored."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, Self, TypeVar, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, model_validator
from torch import Tensor

from .approaches import Approach
from .errors import DataError, describe_problems
from .files.atomic import atomic_write
from .files.checks import Array, Logits, as_logits
from .fitting.fitter import Fitter, Method
from .maps import IDENTITY, Map, Shifted
from .quality import Figures
from .scores import recalibrate
from .validation_set import ValidationSet

A = TypeVar("A")

# So many of the validation rows' scores are kept, evenly by rank: a percentile is then exact to 0.001.
_REFERENCE_POINTS = 1000
_Quantiles = Annotated[tuple[FiniteFloat, ...], Field(min_length=1, max_length=_REFERENCE_POINTS)]


@dataclass(frozen=True)
class Prediction(Generic[A]):
    """float64, one entry a row. A percentile is the share of validation rows that scored lower."""

    probabilities: A
    entropy: A
    variation_ratio: A
    mutual_information: A
    entropy_percentile: A | None = None
    variation_ratio_percentile: A | None = None
    mutual_information_percentile: A | None = None


@dataclass(frozen=True)
class HeldOut:
    """Figures on rows that a trial fit did not see, with no calibration and with that fit."""

    rows: int
    before: Figures
    after: Figures


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    method: Method | Literal["none"]
    maps: Annotated[dict[Approach, Map], Field(min_length=1)]
    classes: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    passes: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    rows: Annotated[int, Field(ge=0, lt=2**31)] = 0
    normalised: bool = False
    """Whether it was fitted on log-probabilities."""
    fingerprint: str | None = None
    data_digest: str | None = None
    held_out: dict[Approach, HeldOut] = {}
    references: dict[Approach, tuple[_Quantiles, _Quantiles, _Quantiles]] = Field(default={}, repr=False)
    """Sorted scores of the validation rows, in the order of `SCORES`."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.method != "none" and (None in (self.classes, self.passes) or set(self.references) != set(self.maps)):
            raise ValueError("a fitted calibration needs classes, passes, and references for each of its maps")
        if any(isinstance(map_, Shifted) and len(map_.w) != self.classes for map_ in self.maps.values()):
            raise ValueError("a shift needs one weight a class")
        for scores in self.references.values():
            if any(len(each) != len(scores[0]) or list(each) != sorted(each) for each in scores):
                raise ValueError("references must be sorted, and of one length")
        return self

    @overload
    def predict(self, logits: Tensor, approach: int | None = None) -> Prediction[Tensor]: ...
    @overload
    def predict(self, logits: ArrayLike, approach: int | None = None) -> Prediction[NDArray[np.float64]]: ...
    def predict(self, logits: Array, approach: int | None = None) -> Prediction[Any]:
        """Recalibrate logits [N, L, C] or [N, C]. Tensors give tensors on their device; all else gives NumPy arrays."""
        checked, chosen = as_logits(logits), self.choose(approach)
        self.check(checked, chosen)
        probabilities, scores = self.apply(checked.values, chosen)
        if isinstance(logits, Tensor):
            return Prediction(probabilities, *scores)
        return Prediction(probabilities.numpy(), *scores.numpy())

    def apply(self, logits: Tensor, approach: Approach) -> tuple[Tensor, Tensor]:
        """For logits known to suit: probabilities [N, C], and [3, N] scores, or [6, N] with their percentiles."""
        probabilities, scores = recalibrate(logits, self.maps[approach], approach)
        if approach not in self.references:
            return probabilities, scores
        if (approach, scores.device) not in self._tables:
            self._tables[approach, scores.device] = scores.new_tensor(self.references[approach])
        table = self._tables[approach, scores.device]
        lower = torch.searchsorted(table, scores).double()
        return probabilities, torch.cat([scores, lower / table.shape[1]])

    def choose(self, approach: int | None) -> Approach:
        """The approach asked for, if it was fitted. The default is 3, or else the highest that was."""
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
    def _tables(self) -> dict[tuple[Approach, torch.device], Tensor]:
        return {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calibration) and self.model_dump() == other.model_dump()


UNCALIBRATED = Calibration(method="none", maps=dict.fromkeys(Approach, IDENTITY))


def fit(
    logits: Array,
    labels: Array,
    method: Method = "sp-ts",
    approaches: Iterable[int] | None = None,
    *,
    shift: bool = False,
) -> Calibration:
    """Fit to logits [N, L, C] or [N, C], on the device that they are on, under every approach that they allow."""
    return calibrate(ValidationSet.of(logits, labels), method, approaches, shift=shift)


def fit_map(logits: Array, labels: Array, method: Method = "sp-ts", approach: int = 3, *, shift: bool = False) -> Map:
    """The map alone, without the pass over the data that percentiles need."""
    data = ValidationSet.of(logits, labels)
    (chosen,) = allowed_approaches(data, method, [approach])
    return Fitter(data.logits, data.labels).fit(method, chosen, shift)


def calibrate(
    data: ValidationSet, method: Method = "sp-ts", approaches: Iterable[int] | None = None, *, shift: bool = False
) -> Calibration:
    fitter = Fitter(data.logits, data.labels)
    maps = {approach: fitter.fit(method, approach, shift) for approach in allowed_approaches(data, method, approaches)}
    return Calibration(
        method=method,
        maps=maps,
        classes=data.classes,
        passes=data.passes,
        rows=len(data),
        normalised=data.normalised,
        fingerprint=data.fingerprint,
        references={each: _quantiles(recalibrate(data.logits, maps[each], each).scores) for each in maps},
    )


def allowed_approaches(data: ValidationSet, method: str, asked: Iterable[int] | None) -> list[Approach]:
    wanted = set(Approach if asked is None else asked)
    if not wanted or not wanted <= set(Approach):
        raise DataError("approaches must be some of 1, 2 and 3")
    allowed = [
        each for each in Approach if each in wanted and (not data.lost_offsets or is_shift_invariant(method, each))
    ]
    if not allowed:
        raise DataError(
            f"these are probabilities or their logarithms, and {method} under approaches 1 and 2 needs the raw logits; "
            f"use approach 3 or method ts, or save the logits from before the softmax"
        )
    return allowed


def is_shift_invariant(method: str, approach: Approach) -> bool:
    return method in ("none", "ts") or approach is Approach.EQUIVALENT_LOGIT


def check_shape(passes: int, classes: int, its_passes: int | None, its_classes: int | None, owner: str) -> None:
    """Refuse another class count, or one pass for many. Averaging softens, so the two need different maps."""
    if its_classes not in (None, classes):
        raise DataError(f"these logits have {classes} classes, and {owner} has {its_classes}")
    if its_passes is not None and (passes > 1) != (its_passes > 1):
        raise DataError(
            f"these logits have {passes} pass(es) a row, and {owner} is for {its_passes}; a map for a single pass is "
            f"wrong for an average of passes, and the reverse. Make matching logits with `calibserve collect`; "
            f"`--no-dropout` makes it, and the service, run a single pass"
        )


def _quantiles(scores: Tensor) -> Any:
    rows = scores.shape[1]
    points = min(rows, _REFERENCE_POINTS)
    ranks = ((torch.arange(points, dtype=torch.float64) + 0.5) * rows / points).long()
    return scores.cpu().sort().values[:, ranks].tolist()
