"""The shapes of bodies and answers, for the OpenAPI document."""

from typing import Any

from pydantic import BaseModel, Field

from ....calibrators.calibration import HeldOut
from ....calibrators.fitting.holdout import Comparison
from ...audit.figures import AuditFigures
from ...monitoring.drift import Drift

BINARY = {"schema": {"type": "string", "format": "binary"}}

_MEANINGS = {
    400: "The body is malformed.",
    401: "The token is missing or wrong.",
    403: "The route is off, because no token is set.",
    404: "There is no such thing.",
    408: "The body stopped arriving, or came too slowly.",
    409: "The service's state does not allow it now.",
    413: "Past a stated limit.",
    415: "A format or encoding that is not read.",
    422: "The input cannot be used; the message says why.",
    500: "The model failed on a valid image.",
    503: "Overloaded, stopping, or without its store. See `Retry-After`.",
    507: "The disk is full.",
}
BODY_ERRORS = (400, 408, 413, 415, 422, 503)


class Error(BaseModel):
    error: str = Field(description="The cause and the remedy.")


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": _MEANINGS[status]} for status in statuses}


def body(content: dict[str, Any], required: bool = True) -> dict[str, Any]:
    """Describe a body without making it a handler's argument, which FastAPI would read whole before our checks."""
    return {"requestBody": {"required": required, "content": content}}


def query(model: type[BaseModel]) -> dict[str, Any]:
    """Describe query parameters that a handler reads itself."""
    fields = model.model_json_schema()["properties"].items()
    return {"parameters": [{"name": name, "in": "query", "schema": schema} for name, schema in fields]}


def object_of(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"schema": {"type": "object", "required": required, "properties": properties}}


def array_of(items: Any) -> dict[str, Any]:
    return {"type": "array", "minItems": 1, "items": items}


class CalibrationSummary(BaseModel, extra="allow"):
    version: int | None = Field(description="Null while the service is uncalibrated.")
    created: str | None
    method: str
    novelty: str | None = Field(description="The kind of novelty detector: `features`, `logits` or null.")
    guarantees: dict[str, Any] | None = Field(description="By approach: the share accepted, and the mean set size.")
    approaches: list[int]
    parameters: dict[str, dict[str, Any]] = Field(description="By approach. `t` and `c` multiply; `divisor` is 1/t.")


class VersionReport(CalibrationSummary):
    reason: str
    rows: int
    passes: int | None
    classes: int | None
    fingerprint: str | None
    data_digest: str | None
    held_out: dict[str, HeldOut] = Field(description="By approach; `before` means uncalibrated.")
    notes: list[str]


class RefitReport(VersionReport):
    activated: bool
    comparison: dict[str, Comparison] = Field(description="By approach, against the version that was active.")


class DropoutSite(BaseModel):
    module: str
    kind: str = Field(description="`element`, `channel`, or `other` for another kind of randomness.")
    rate: float | None


class ModelReport(BaseModel):
    model: str
    calibration: CalibrationSummary
    ood_percentile: float
    max_error: float
    coverage: float
    audit_share: float
    fingerprint: str | None = None
    labels: list[str] | None = None
    input_size: int | tuple[int, int] | None = None
    preprocessing: dict[str, Any] | None = None
    passes: int | None = None
    seed: int | None = None
    dropout_sites: list[DropoutSite] = []
    device: str | None = None
    engine: str | None = Field(None, description="`openvino`, `eager`, `cuda-graphs` or `plain`.")
    plain_because: str | None = Field(None, description="Why the model runs on the slower plain path, if it does.")
    precision: str | None = None
    threads: int


class MonitorReport(BaseModel):
    drift: Drift
    audit: AuditFigures


class Health(BaseModel):
    live: bool
    ready: bool
