"""The shapes of bodies and answers, for the OpenAPI document."""

from typing import Any

from pydantic import BaseModel, Field

from ....calibrators.calibration import HeldOut
from ....calibrators.fitting.holdout import Comparison

BINARY = {"schema": {"type": "string", "format": "binary"}}

_MEANINGS = {
    400: "The body is malformed.",
    401: "The admin token is missing or wrong.",
    403: "Admin is off, because no token is set.",
    404: "There is no such thing.",
    408: "The body stopped arriving.",
    409: "The service's state does not allow it now.",
    413: "Past a stated limit.",
    415: "A format or encoding that is not read.",
    422: "The input cannot be used; the message says why.",
    503: "Overloaded, stopping, or without its store. See `Retry-After`.",
    507: "The disk is full.",
}
BODY_ERRORS = (400, 408, 413, 415, 422, 503)


class Error(BaseModel):
    error: str = Field(description="The cause and the remedy.")


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": _MEANINGS[status]} for status in statuses}


def body(content: dict[str, Any]) -> dict[str, Any]:
    """Declared apart from the handler's arguments, or FastAPI would read it all before any check of ours."""
    return {"requestBody": {"required": True, "content": content}}


def object_of(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"schema": {"type": "object", "required": required, "properties": properties}}


def array_of(items: Any) -> dict[str, Any]:
    return {"type": "array", "minItems": 1, "items": items}


class RankedClass(BaseModel):
    label: str
    class_index: int
    probability: float


class Ood(BaseModel):
    flagged: bool = Field(description="Whether the entropy's percentile is above the threshold.")
    entropy_percentile: float = Field(description="The share of validation rows that scored lower.")
    variation_ratio_percentile: float
    mutual_information_percentile: float


class Prediction(BaseModel):
    label: str
    class_index: int
    confidence: float
    top: list[RankedClass]
    probabilities: list[float]
    entropy: float = Field(description="In nats.")
    variation_ratio: float = Field(description="One minus the confidence.")
    mutual_information: float = Field(description="In nats.")
    ood: Ood | None = Field(description="Null before any fit.")


class CalibrationUsed(BaseModel):
    version: int | None
    method: str
    approach: int


class Predictions(BaseModel):
    model: str
    passes: int
    calibration: CalibrationUsed
    predictions: list[Prediction]


class CalibrationSummary(BaseModel):
    version: int | None
    created: str | None
    method: str
    approaches: list[int]
    parameters: dict[str, dict[str, Any]] = Field(description="By approach. `t` and `c` multiply; `divisor` is 1/t.")


class VersionReport(CalibrationSummary):
    reason: str
    rows: int
    passes: int
    classes: int
    fingerprint: str | None
    data_digest: str | None
    held_out: dict[str, HeldOut] = Field(description="By approach; `before` is with no calibration.")
    notes: list[str]


class RefitReport(VersionReport):
    activated: bool
    comparison: dict[str, Comparison] = Field(description="By approach, against the version that was active.")


class VersionLine(BaseModel):
    version: int
    active: bool
    created: str
    method: str
    rows: int
    passes: int
    reason: str


class Activation(BaseModel):
    version: int
    time: str
    cause: str


class History(BaseModel):
    active: int | None
    versions: list[VersionLine]
    activations: list[Activation]


class DropoutSite(BaseModel):
    module: str
    kind: str = Field(description="`element`, `channel`, or `other` for randomness that the plan does not know.")
    rate: float | None


class ModelReport(BaseModel):
    model: str
    calibration: CalibrationSummary
    ood_percentile: float
    fingerprint: str | None = None
    labels: list[str] | None = None
    input_size: int | None = None
    preprocessing: dict[str, Any] | None = None
    passes: int | None = None
    seed: int | None = None
    dropout_sites: list[DropoutSite] = []
    device: str | None = None
    engine: str | None = Field(None, description="`onnxruntime`, `eager`, `cuda-graphs` or `plain`.")
    plain_because: str | None = Field(None, description="Why the model runs on the slower plain path, if it does.")
    precision: str | None = None
    threads: int


class Health(BaseModel):
    live: bool
    ready: bool
