"""Refits, calibration versions, and the audit sample's deletion. All need the admin token."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from ....calibrators import Calibration, ValidationSet, read_validation
from ....calibrators.files.validation import Layout
from ....calibrators.fitting.fitter import Method
from ...calibration.refit import Activate, FitOptions, RefitResult, parse_approaches
from ...calibration.reports import version_report
from ...calibration.store import History
from ...calibration.versions import Version
from ...errors import ConflictError, StoreError
from ...wiring import Service
from ..errors import HANDLED, RefusalError, printable, status_of
from ..request_body import chunks
from ..tokens import requires_token
from ..uploads import received
from .schemas import BINARY, BODY_ERRORS, RefitReport, VersionReport, body, errors, object_of

MAX_CALIBRATION_BYTES = 2**24

Number = Annotated[int, Path(ge=1, lt=2**31)]

_VALIDATION = {
    "application/octet-stream": BINARY,
    "multipart/form-data": object_of(["logits"], logits=BINARY["schema"], labels=BINARY["schema"]),
}
_CREATES: dict[str, Any] = {
    "status_code": 201,
    "response_model": RefitReport,
    "responses": errors(409, 507, *BODY_ERRORS),
}

log = logging.getLogger(__name__)


class ActivateQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt `activate=never` must not put a version live.

    activate: Activate = Field("auto", description="`auto` activates the version only if it passes the gate.")


class RefitQuery(ActivateQuery):
    source: Literal["upload", "feedback"] = Field("upload", description="`feedback` fits the audit sample's labels.")
    method: Method = "auto"
    approaches: str | None = Field(None, description="Such as `1,2,3`. Default: all that the data allow.")
    shift: bool = Field(False, description="Also learn the shift of the paper's section 3.4.2.")
    per_class: bool = Field(False, description="Also learn terms for each class, which can change the predicted class.")
    layout: Layout | None = Field(None, description="The axis order, where the shape leaves it open.")


class RollbackQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    if_active: int | None = Field(None, ge=0, description="Roll back only if this version is active; 0 means none.")


class RefitStatus(BaseModel):
    running: bool
    last_error: str | None = Field(description="Why this replica's latest refit failed, if it did.")


class Deleted(BaseModel):
    deleted: int


def router(service: Service) -> APIRouter:
    store, refitter, active = service.store, service.refitter, service.active
    guard = requires_token("admin", service.admin_token)
    routes = APIRouter(prefix="/admin", tags=["admin"], dependencies=[guard], responses=errors(401, 403, 503))

    @routes.post("/refit", openapi_extra=body(_VALIDATION, required=False), **_CREATES)
    async def refit(request: Request, query: Annotated[RefitQuery, Query()]) -> Any:
        """Fit a new version to uploaded validation logits, or with `source=feedback` to the audit sample's labels."""
        options = FitOptions(query.method, parse_approaches(query.approaches), query.shift, query.per_class)
        with _one_refit_at_a_time(service):
            if query.source == "upload":
                source: Any = await _read_upload(request, service, query.layout)
            elif any([chunk async for chunk in chunks(request, MAX_CALIBRATION_BYTES)]):
                raise RefusalError(422, "a refit with source=feedback takes no body; leave out one or the other")
            else:
                source = await asyncio.to_thread(service.audit.recent)
            return await asyncio.to_thread(lambda: outcome_report(refitter.refit(source, options, query.activate)))

    @routes.get("/refit")
    async def refit_status() -> RefitStatus:
        """Whether this replica is running a refit. One goes on to its end even if its caller hangs up."""
        return RefitStatus(running=service.is_refitting, last_error=service.last_refit_error)

    @routes.post("/calibrations", openapi_extra=body({"application/octet-stream": BINARY}), **_CREATES)
    async def upload(request: Request, query: Annotated[ActivateQuery, Query()]) -> Any:
        """Store a file from `calibserve fit -o` as a version."""
        with _one_refit_at_a_time(service):
            async with received(request, MAX_CALIBRATION_BYTES) as (file, _):
                file.seek(0)
                calibration = await asyncio.to_thread(lambda: Calibration.parse(file.read()))
            return await asyncio.to_thread(lambda: outcome_report(refitter.adopt(calibration, query.activate)))

    @routes.get("/calibrations")
    def history() -> History:
        """Every version, and every change of the active one, newest first."""
        return store.history()

    @routes.get("/calibrations/{version}", response_model=VersionReport, responses=errors(404, 409, 422))
    def one_version(version: Number) -> Any:
        """One version's parameters, held-out figures and guarantees."""
        return report(store.get(version))

    @routes.get("/calibrations/{version}/file", responses=errors(404, 409, 422))
    def version_file(version: Number) -> Response:
        """One version as a file, such as `calibserve fit -o` writes."""
        return Response(store.get(version).calibration.model_dump_json(), media_type="application/json")

    @routes.post("/calibrations/{version}/activate", response_model=VersionReport, responses=errors(404, 409, 422))
    def activate(version: Number) -> Any:
        """Make a stored version the active one, on every replica."""
        usable = active.read(version)
        store.activate(version)
        active.refresh()
        return report(usable)

    @routes.post("/rollback", response_model=VersionReport, responses=errors(409, 422))
    def roll_back(query: Annotated[RollbackQuery, Query()]) -> Any:
        """Return to what was active before. Repeat it to go further back, as far as no calibration at all."""
        history = store.history()
        restored = active.read(history.rollback_to)
        store.roll_back(over=history.active if query.if_active is None else query.if_active or None)
        active.refresh()
        return report(restored)

    @routes.delete("/audit")
    def delete_audit_sample() -> Deleted:
        """Delete this model's audit sample, with its labels."""
        return Deleted(deleted=service.audit.clear())

    def report(version: Version) -> dict[str, Any]:
        return version_report(version, service.predictor.default_policy)

    def outcome_report(outcome: RefitResult) -> dict[str, Any]:
        service.prometheus.refit("activated" if outcome.activated else "stored")
        log.info("stored calibration version %s: %s", outcome.version.number, outcome.version.reason)
        comparisons = outcome.trial.comparisons if outcome.trial else {}
        comparison = {str(approach): each for approach, each in comparisons.items()}
        return report(outcome.version) | {"activated": outcome.activated, "comparison": comparison}

    return routes


async def _read_upload(request: Request, service: Service, layout: Layout | None) -> ValidationSet:
    limit, names = service.settings.max_upload_bytes, service.model.labels if service.model else None
    async with received(request, limit) as (file, labels):
        return await asyncio.to_thread(read_validation, file, labels, layout=layout, class_names=names, max_bytes=limit)


@contextmanager
def _one_refit_at_a_time(service: Service) -> Iterator[None]:
    if service.is_refitting:
        raise ConflictError("another refit is running; retry when it has answered")
    service.is_refitting, service.last_refit_error = True, None
    try:
        if not service.active.store_is_up:
            raise StoreError("the calibration store is unavailable, so nothing could be kept; check it, then retry")
        yield
    except Exception as error:
        service.prometheus.refit("refused" if status_of(error) < 500 else "failed")
        service.last_refit_error = printable(str(error)) if isinstance(error, HANDLED) else "internal error"
        raise
    finally:
        service.is_refitting = False
