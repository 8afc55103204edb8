import asyncio
import hashlib
import hmac
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import ClientDisconnect

from ....calibrators import Calibration
from ....calibrators.files.validation import Layout
from ....calibrators.fitting.fitter import Method
from ...calibration.refit import Activate, Outcome, parse_approaches
from ...calibration.reports import version_report
from ...errors import REQUEST_ERRORS, RefusalError, StoreError, status_of
from ...wiring import Service
from ..uploads import received
from .schemas import BINARY, BODY_ERRORS, History, RefitReport, VersionReport, body, errors, object_of

MAX_CALIBRATION_BYTES = 2**24

Number = Annotated[int, Path(ge=1, lt=2**31)]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]

_VALIDATION = {
    "application/octet-stream": BINARY,
    "multipart/form-data": object_of(["logits"], logits=BINARY["schema"], labels=BINARY["schema"]),
}

log = logging.getLogger(__name__)


class ActivateQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt `activate=never` must not put a version live.

    activate: Activate = Field("auto", description="`auto` activates unless the held-out comparison shows it worse.")


class RefitQuery(ActivateQuery):
    method: Method = "sp-ts"
    approaches: str | None = Field(None, description="Such as `1,2,3`. Default: all that the data allow.")
    shift: bool = Field(False, description="Also learn the shift of the paper's section 3.4.2.")
    layout: Layout | None = Field(None, description="The axis order, where the shape leaves it open.")


def router(service: Service) -> APIRouter:
    store, refitter = service.store, service.refitter
    refitting = False

    async def authorise(credentials: Bearer) -> None:
        if service.admin_token is None:
            raise RefusalError(403, "admin is off; to turn it on, restart with CALIBSERVE_ADMIN_TOKEN set to a secret")
        given = credentials.credentials.encode("latin-1") if credentials else b""
        # Digests have one length, so not even the token's length shows in the timing.
        if not hmac.compare_digest(*(hashlib.sha256(each).digest() for each in (given, service.admin_token.encode()))):
            raise RefusalError(401, "the admin token is missing or wrong; send it as `Authorization: Bearer TOKEN`")

    @contextmanager
    def one_at_a_time() -> Iterator[None]:
        nonlocal refitting
        if refitting:
            raise RefusalError(409, "another refit is running; retry when it has answered")
        refitting = True
        try:
            if not service.active.store_is_up:
                raise StoreError("the calibration store is unavailable, so nothing could be kept; check it, then retry")
            yield
        except Exception as error:
            by_caller = isinstance(error, ClientDisconnect) or (
                isinstance(error, REQUEST_ERRORS) and status_of(error) < 500
            )
            service.telemetry.refit("refused" if by_caller else "failed")
            raise
        finally:
            refitting = False

    def report(outcome: Outcome) -> dict[str, Any]:
        service.telemetry.refit("activated" if outcome.activated else "stored")
        log.info("stored calibration version %s: %s", outcome.version.number, outcome.version.reason)
        comparison = (
            {str(approach): each for approach, each in outcome.trial.comparisons.items()} if outcome.trial else {}
        )
        return version_report(outcome.version) | {"activated": outcome.activated, "comparison": comparison}

    routes = APIRouter(
        prefix="/admin", tags=["admin"], dependencies=[Depends(authorise)], responses=errors(401, 403, 503)
    )
    creates: dict[str, Any] = {
        "status_code": 201,
        "response_model": RefitReport,
        "responses": errors(409, 507, *BODY_ERRORS),
    }

    @routes.post("/refit", openapi_extra=body(_VALIDATION), **creates)
    async def refit(request: Request, query: Annotated[RefitQuery, Query()]) -> Any:
        """Fit a new version to validation logits: `.npz`, safetensors, JSON, CSV, or two `.npy` parts."""
        approaches = parse_approaches(query.approaches)
        with one_at_a_time():
            async with received(request, service.settings.max_upload_bytes) as (file, labels):
                data = await asyncio.to_thread(refitter.read, file, labels, query.layout)
            return report(
                await asyncio.to_thread(refitter.refit, data, query.method, approaches, query.shift, query.activate)
            )

    @routes.post("/calibrations", openapi_extra=body({"application/octet-stream": BINARY}), **creates)
    async def upload(request: Request, query: Annotated[ActivateQuery, Query()]) -> Any:
        """Store a file from `calibserve fit -o` as a version."""
        with one_at_a_time():
            async with received(request, MAX_CALIBRATION_BYTES) as (file, _):
                file.seek(0)
                calibration = await asyncio.to_thread(lambda: Calibration.parse(file.read()))
            return report(await asyncio.to_thread(refitter.adopt, calibration, query.activate))

    @routes.get("/calibrations", response_model=History)
    def history() -> Any:
        """Every version, and every change of the active one, newest first."""
        versions, activations = store.listing()
        active = activations[0]["version"] if activations else None
        lines = [line | {"active": line["version"] == active} for line in versions]
        return {"active": active, "versions": lines, "activations": activations}

    @routes.get("/calibrations/{version}", response_model=VersionReport, responses=errors(404, 422))
    def one_version(version: Number) -> Any:
        """One version's parameters and held-out figures."""
        return version_report(store.get(version))

    @routes.post("/calibrations/{version}/activate", response_model=VersionReport, responses=errors(404, 422))
    def activate(version: Number) -> Any:
        """Make a stored version the active one, on every replica."""
        activated = store.activate(version)
        service.active.refresh()
        return version_report(activated)

    @routes.post("/rollback", response_model=VersionReport, responses=errors(409))
    def roll_back() -> Any:
        """Return to the version that was active before. Repeat it to go further back."""
        restored = store.roll_back()
        service.active.refresh()
        return version_report(restored)

    return routes
