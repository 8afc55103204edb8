import io
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from numpy.lib.format import MAGIC_PREFIX

from ....calibrators.calibration import check_shape
from ....calibrators.files.arrays import read_npy
from ....calibrators.files.checks import Logits, as_logits
from ....models.sampling.sampler import Sampler
from ...calibration.active_version import NO_VERSION
from ...calibration.reports import version_report
from ...errors import RefusalError
from ...inference.answer import Choice
from ...wiring import Service
from .. import image_inputs
from ..request_body import json_object
from .schemas import BINARY, BODY_ERRORS, ModelReport, Predictions, array_of, body, errors, object_of

# An answer takes about 25 bytes for each probability and 80 for each entry of `top`; a row costs what 50 numbers do.
MAX_ANSWER_NUMBERS = 5_000_000

ApproachQuery = Annotated[int | None, Query(ge=1, le=3, description="Default: 3, or else the highest that was fitted.")]
TopK = Annotated[int, Query(ge=1, le=1000, description="How many classes to list in `top`.")]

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

    @routes.post(
        "/v1/predict", response_model=Predictions, responses=errors(409, *BODY_ERRORS), openapi_extra=body(_IMAGES)
    )
    async def predict(
        request: Request,
        approach: ApproachQuery = None,
        top_k: TopK = 5,
        calibrated: Annotated[bool, Query(description="False gives the plain mean of the passes.")] = True,
    ) -> Response:
        """Classify one image's bytes, multipart files, base64 images in JSON, or a uint8 `.npy` of [N, H, W, 3]."""
        choice = Choice.of(service.active.version if calibrated else NO_VERSION, approach)
        return await service.pipeline.predict(
            request,
            lambda data: (image_inputs.from_body(data, request.headers, service.settings.max_images), choice),
            lambda answer: Response(answer.as_json(top_k), media_type="application/json"),
        )

    @routes.post(
        "/v1/recalibrate", response_model=Predictions, responses=errors(*BODY_ERRORS), openapi_extra=body(_LOGITS)
    )
    async def recalibrate(request: Request, approach: ApproachQuery = None, top_k: TopK = 5) -> Response:
        """Recalibrate and score logits [N, L, C] or [N, C], in JSON or as a `.npy`."""
        choice = Choice.of(service.active.version, approach)

        def parse(data: bytes) -> Logits:
            logits = _logits(data)
            rows, passes, classes = logits.values.shape
            check_shape(passes, classes, service.subject.passes, service.subject.classes, "this service")
            choice.version.calibration.check(logits, choice.approach)
            if rows > (most := MAX_ANSWER_NUMBERS // (classes + 3 * min(top_k, classes) + 50)):
                raise RefusalError(
                    413, f"{rows:,} rows are over the limit of {most:,} at this many classes; send fewer"
                )
            return logits

        return await service.pipeline.recalibrate(
            request, parse, choice, lambda answer: Response(answer.as_json(top_k), media_type="application/json")
        )

    @routes.get("/v1/model")
    async def model() -> ModelReport:
        """What is served, how it runs, and the active calibration."""
        version = service.active.version
        return ModelReport(
            model=service.subject.name,
            calibration=version_report(version),  # type: ignore[arg-type]
            ood_percentile=service.settings.ood_percentile,
            threads=service.threads,
            **(_describe(service.sampler) if service.sampler else {"passes": version.calibration.passes}),
        )

    return routes


def _logits(data: bytes) -> Logits:
    if data.startswith(MAGIC_PREFIX):
        return as_logits(read_npy(io.BytesIO(data), len(data)))
    if "logits" not in (content := json_object(data)):
        raise RefusalError(422, 'the body must be {"logits": [N][L][C] or [N][C]}, or a .npy of that shape')
    return as_logits(content["logits"])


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
