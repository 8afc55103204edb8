"""Predictions from images or from logits, and the description of what gives them."""

import io
from dataclasses import asdict
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import NDArray
from pydantic import ValidationError

from ....calibrators.files.arrays import read_npy
from ....calibrators.files.checks import as_logits
from ....calibrators.suitability import check_shape
from ....models.sampling.sampler import Sampler
from ...calibration.reports import version_report
from ...inference.answer import Answer, to_json
from ...inference.options import Options, ResolvedOptions
from ...served_model import ServedModel
from ...wiring import Service
from .. import image_inputs
from ..errors import RefusalError
from ..request_body import json_object, parsing_work, read_body, unless_abandoned
from .schemas import BINARY, BODY_ERRORS, ModelReport, array_of, body, errors, object_of, query

_NUMBERS = array_of({"type": "number"})
_IMAGES = {
    "application/octet-stream": BINARY,
    "application/json": object_of(["images"], images=array_of({"type": "string", "contentEncoding": "base64"})),
    "multipart/form-data": object_of(["files"], files=array_of(BINARY["schema"])),
}
_LOGITS = {
    "application/json": object_of(["logits"], logits={"anyOf": [array_of(array_of(_NUMBERS)), array_of(_NUMBERS)]}),
    "application/octet-stream": BINARY,
}


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["predictions"])
    predictor, scheduler, settings = service.predictor, service.scheduler, service.settings

    @routes.post(
        "/v1/predict",
        response_model=Answer,
        responses=errors(409, 500, *BODY_ERRORS),
        openapi_extra=body(_IMAGES) | query(Options),
    )
    async def predict(request: Request) -> Response:
        """Classify one image's bytes, multipart files, base64 images in JSON, or a uint8 `.npy` of [N, H, W, 3]."""
        predictor.require_model()
        ticket, options = request.state.ticket, predictor.resolve(_read_options(request))
        data = await read_body(request, service)
        images = await scheduler.parse(
            ticket, parsing_work(data), image_inputs.from_body, data, request.headers, settings.max_images
        )
        answer = await unless_abandoned(request, scheduler.predict(ticket, images, options))
        return Response(await scheduler.render(ticket, answer, to_json), media_type="application/json")

    @routes.post(
        "/v1/recalibrate",
        response_model=Answer,
        responses=errors(*BODY_ERRORS),
        openapi_extra=body(_LOGITS) | query(Options),
    )
    async def recalibrate(request: Request) -> Response:
        """Give the same answer from logits [N, L, C] or [N, C], in JSON or as a `.npy`."""
        ticket, options = request.state.ticket, predictor.resolve(_read_options(request))
        data = await read_body(request, service)
        logits = await scheduler.parse(ticket, parsing_work(data), _read_logits, data, service.model, options)
        answer = await unless_abandoned(request, scheduler.recalibrate(ticket, logits, options))
        return Response(await scheduler.render(ticket, answer, to_json), media_type="application/json")

    @routes.get("/v1/model", response_model=ModelReport)
    def model() -> dict[str, Any]:
        """What is served, how it runs, and the active calibration."""
        version = service.active.version
        return {
            "model": predictor.name,
            "calibration": version_report(version, predictor.default_policy),
            "threads": service.threads,
            **settings.model_dump(include={"ood_percentile", "max_error", "coverage", "audit_share"}),
            **(_describe(service.model.sampler) if service.model else {"passes": version.calibration.passes}),
        }

    return routes


def _read_options(request: Request) -> Options:
    """FastAPI could do this from a handler's signature, but it takes a fifth of a millisecond over it."""
    try:
        return Options.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _read_logits(data: bytes, model: ServedModel | None, options: ResolvedOptions) -> NDArray[np.float32]:
    if data.startswith(MAGIC_PREFIX):
        logits = as_logits(read_npy(io.BytesIO(data), len(data)))
    elif "logits" in (content := json_object(data)):
        logits = as_logits(content["logits"])
    else:
        raise RefusalError(422, 'the body must be {"logits": [N][L][C] or [N][C]}, or a .npy of that shape')
    if model:
        _, passes, classes = logits.values.shape
        check_shape(passes, classes, model.sampler.passes, len(model.labels), "this service")
    options.version.calibration.check(logits, options.approach)
    return logits.values.numpy()


def _describe(sampler: Sampler) -> dict[str, Any]:
    return {
        "fingerprint": sampler.fingerprint,
        "labels": sampler.model.labels,
        "input_size": sampler.model.preprocessing.size,
        "preprocessing": asdict(sampler.model.preprocessing),
        "passes": sampler.passes,
        "seed": sampler.options.seed,
        "dropout_sites": [
            {
                "module": site.module,
                "kind": site.draw.kind if site.draw else "other",
                "rate": site.draw and site.draw.rate,
            }
            for site in sampler.sites
        ],
        "device": str(sampler.device),
        "engine": sampler.engine_name,
        "plain_because": sampler.plain_because,
        "precision": sampler.precision,
    }
