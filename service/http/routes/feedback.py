"""People's labels for the images that were drawn for audit."""

import asyncio

from fastapi import APIRouter, Request

from ...audit.labels import Receipt
from ...wiring import Service
from .. import label_inputs
from ..request_body import read_body
from ..tokens import requires_token
from .schemas import BODY_ERRORS, array_of, body, errors, object_of

MAX_FEEDBACK_BYTES = 2**23

_LABEL = object_of(["audit_id", "label"], audit_id={"type": "string"}, label={"type": ["string", "integer"]})
_LABELS = {
    "application/json": object_of(["labels"], labels=array_of(_LABEL["schema"])),
    "text/csv": {"schema": {"type": "string"}},
}


def router(service: Service) -> APIRouter:
    guard = requires_token("feedback", service.settings.feedback_token, service.admin_token)
    routes = APIRouter(tags=["audit"], dependencies=[guard])

    @routes.post("/v1/feedback", responses=errors(401, 403, *BODY_ERRORS), openapi_extra=body(_LABELS))
    async def feedback(request: Request) -> Receipt:
        """Label drawn images by class name or index, in JSON or in CSV with the columns `audit_id` and `label`."""
        data = await read_body(request, service, MAX_FEEDBACK_BYTES)
        return await asyncio.to_thread(lambda: service.audit.record(label_inputs.from_body(data, request.headers)))

    return routes
