"""From pixels or logits to an answer. The routes, the inference protocol and the command line all come through here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np
import orjson
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...calibrators import Approach, DataError
from ...calibrators.scores import SCORES
from ...models.images.preprocessing import Pixels
from ..calibration.compatibility import Subject
from ..calibration.store import Version

if TYPE_CHECKING:
    from ...models.sampling.sampler import Sampler

Table: TypeAlias = NDArray[np.float64]
"""A row for each image: its probabilities, its three scores, and their percentiles once there has been a fit."""


class Choice(NamedTuple):
    """Made once as a request arrives, so that all of its answer comes from one version."""

    version: Version
    approach: Approach

    @classmethod
    def of(cls, version: Version, approach: int | None) -> Self:
        return cls(version, version.calibration.choose(approach))


def predict(sampler: "Sampler", batch: Sequence[tuple[Pixels, Choice]]) -> list[Table]:
    """Sample several requests' images together, then recalibrate and score each as it chose."""
    logits = sampler(np.concatenate([pixels for pixels, _ in batch])).logits
    tables = {choice: score(logits, choice) for choice in {choice for _, choice in batch}}
    ends = np.cumsum([len(pixels) for pixels, _ in batch])
    return [tables[choice][end - len(pixels) : end] for (pixels, choice), end in zip(batch, ends, strict=True)]


@torch.inference_mode()
def score(logits: Tensor, choice: Choice) -> Table:
    probabilities, scores = choice.version.calibration.apply(logits, choice.approach)
    return torch.cat([probabilities, scores.T], 1).cpu().numpy()


@dataclass(frozen=True)
class Answer:
    subject: Subject
    choice: Choice
    passes: int
    probabilities: Table
    scores: dict[str, Table]
    percentiles: dict[str, Table]
    """Empty before any fit."""
    flagged: NDArray[np.bool_] | None

    @classmethod
    def of(cls, table: Table, subject: Subject, choice: Choice, passes: int, ood_percentile: float) -> Self:
        if not (finite := np.isfinite(table).all(1)).all():
            raise DataError(f"image {finite.argmin()}: the model gives NaN or infinity for it, so there is no answer")
        fitted = choice.approach in choice.version.calibration.references
        classes = table.shape[1] - len(SCORES) * (1 + fitted)
        columns = table[:, classes:].T
        percentiles = dict(zip(SCORES, columns[len(SCORES) :], strict=False))
        flagged = percentiles["entropy"] > ood_percentile if fitted else None
        scores = dict(zip(SCORES, columns, strict=False))
        return cls(subject, choice, passes, table[:, :classes], scores, percentiles, flagged)

    def label(self, index: int) -> str:
        return str(index) if self.subject.labels is None else self.subject.labels[index]

    def as_dict(self, top_k: int) -> dict[str, Any]:
        order = np.argsort(-self.probabilities, axis=1, kind="stable")[:, :top_k]
        best = np.take_along_axis(self.probabilities, order, 1).tolist()
        scores = {name: values.tolist() for name, values in self.scores.items()}
        percentiles = {f"{name}_percentile": values.tolist() for name, values in self.percentiles.items()}

        def prediction(row: int, ranked: list[int]) -> dict[str, Any]:
            pairs = zip(ranked, best[row], strict=True)
            top = [{"label": self.label(index), "class_index": index, "probability": each} for index, each in pairs]
            ood = {name: values[row] for name, values in percentiles.items()}
            return {
                "label": top[0]["label"],
                "class_index": ranked[0],
                "confidence": best[row][0],
                "top": top,
                "probabilities": np.ascontiguousarray(self.probabilities[row]),
                **{name: values[row] for name, values in scores.items()},
                "ood": None if self.flagged is None else {"flagged": bool(self.flagged[row]), **ood},
            }

        version, approach = self.choice
        return {
            "model": self.subject.name,
            "passes": self.passes,
            "calibration": {"version": version.number, "method": version.calibration.method, "approach": int(approach)},
            "predictions": [prediction(row, ranked) for row, ranked in enumerate(order.tolist())],
        }

    def as_json(self, top_k: int) -> bytes:
        return orjson.dumps(self.as_dict(top_k), option=orjson.OPT_SERIALIZE_NUMPY)
