"""An answer's fields. The JSON, its OpenAPI schema, the V2 tensors and the commands' output all follow from these."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import ConfigDict, GetPydanticSchema, with_config

from ...calibrators import Prediction
from ...calibrators.errors import TooLargeError

# Each class in a prediction set takes about 80 bytes of JSON.
MAX_SET_ENTRIES = 1_000_000

Probabilities: TypeAlias = Annotated[NDArray[np.float64], GetPydanticSchema(lambda _, schema: schema(list[float]))]


@dataclass(frozen=True)
class RankedClass:
    label: str
    class_index: int
    probability: float


@dataclass(frozen=True)
class Ood:
    """How unusual the image is. Each percentile is the share of validation images that scored lower."""

    flagged: bool
    """Whether the novelty percentile is above the service's threshold."""
    novelty_percentile: float | None
    """Null for a version that has no novelty detector. The flag then follows the entropy percentile."""
    entropy_percentile: float
    variation_ratio_percentile: float
    mutual_information_percentile: float


@dataclass(frozen=True)
class ImageAnswer:
    label: str
    class_index: int
    confidence: float
    decision: Literal["accept", "review"] | None
    """Whether the label may be used unchecked, at the error rate that was asked for. Null before any fit."""
    prediction_set: list[RankedClass] | None
    """The classes that may be the true one, at the coverage that was asked for. Null before any fit."""
    top: list[RankedClass]
    probabilities: Probabilities
    entropy: float
    """In nats."""
    variation_ratio: float
    """One minus the confidence."""
    mutual_information: float
    """In nats."""
    ood: Ood | None
    """Null before any fit."""
    audit_id: str | None
    """Set where the image was drawn for audit. Post its true label to /v1/feedback."""


@dataclass(frozen=True)
class CalibrationUsed:
    version: int | None
    method: str
    approach: int


@with_config(ConfigDict(use_attribute_docstrings=True))
@dataclass(frozen=True)
class Answer:
    model: str
    passes: int
    calibration: CalibrationUsed
    predictions: list[ImageAnswer]
    """One for each image, in order."""


def to_json(content: object) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def image_answers(
    prediction: Prediction[NDArray[Any]], labels: Sequence[str] | None, top_k: int, audit_ids: Sequence[str | None]
) -> list[ImageAnswer]:
    """Turn a calibration's arrays into one answer for each image. Without `labels`, a class is named by its index."""
    probabilities = np.ascontiguousarray(prediction.probabilities)
    rows = len(probabilities)

    def column(name: str) -> list[Any]:
        values = getattr(prediction, name)
        return [None] * rows if values is None else list(values.tolist())

    order = np.argsort(-probabilities, axis=1, kind="stable")
    in_top = np.broadcast_to(np.arange(order.shape[1]) < top_k, order.shape)
    tops = _ranked(probabilities, order, in_top, labels)
    sets: Sequence[list[RankedClass] | None] = [None] * rows
    if prediction.prediction_set is not None:
        if np.count_nonzero(prediction.prediction_set) > MAX_SET_ENTRIES:
            raise TooLargeError(f"the prediction sets would list over {MAX_SET_ENTRIES:,} classes; send fewer rows")
        sets = _ranked(probabilities, order, prediction.prediction_set[np.arange(rows)[:, None], order], labels)
    oods = list(zip(*(column(field.name) for field in fields(Ood)), strict=True))
    accepted, entropy = column("accepted"), column("entropy")
    variation_ratio, mutual_information = column("variation_ratio"), column("mutual_information")
    return [
        ImageAnswer(
            label=top[0].label,
            class_index=top[0].class_index,
            confidence=top[0].probability,
            decision=None if accepted[row] is None else "accept" if accepted[row] else "review",
            prediction_set=sets[row],
            top=top,
            probabilities=probabilities[row],
            entropy=entropy[row],
            variation_ratio=variation_ratio[row],
            mutual_information=mutual_information[row],
            ood=None if prediction.flagged is None else Ood(*oods[row]),
            audit_id=audit_ids[row],
        )
        for row, top in enumerate(tops)
    ]


def _ranked(
    probabilities: NDArray[np.float64], order: NDArray[np.intp], kept: NDArray[np.bool_], labels: Sequence[str] | None
) -> list[list[RankedClass]]:
    """For each row, the classes of `order` at the ranks that `kept` marks."""
    rows, ranks = kept.nonzero()
    indices = order[rows, ranks]
    classes = [
        RankedClass(str(index) if labels is None else labels[index], index, probability)
        for index, probability in zip(indices.tolist(), probabilities[rows, indices].tolist(), strict=True)
    ]
    return [classes[start:end] for start, end in pairwise(rows.searchsorted(np.arange(len(order) + 1)).tolist())]
