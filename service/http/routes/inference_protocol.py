"""The Open Inference Protocol (KServe V2) over REST: a thin adapter on the same prediction path."""

import gzip
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from ... import VERSION
from ...errors import RefusalError
from ...inference.answer import Answer, Choice
from ...wiring import Service
from .. import v2_codec
from ..image_inputs import Picture
from .probes import health
from .schemas import BINARY, BODY_ERRORS, Health, array_of, body, errors, object_of


class ServerMetadata(BaseModel):
    name: str = "calibserve"
    version: str = VERSION
    extensions: list[str] = ["binary_tensor_data"]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = ["1"]
    platform: str = "calibserve"
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ModelReady(Health):
    name: str


class ModelList(BaseModel):
    models: list[str]


class OutputTensor(TensorMetadata):
    data: list[Any] | None = None
    parameters: dict[str, int] | None = None


class InferResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: dict[str, int | str]
    outputs: list[OutputTensor]


_INPUT = object_of(
    ["name", "shape", "datatype", "data"],
    name={"type": "string"},
    shape=array_of({"type": "integer"}),
    datatype={"enum": ["BYTES", "UINT8"]},
    data={"type": "array", "description": "Base64 images, or pixels [N, H, W, 3]; flat or nested."},
)
_REQUEST = {
    "application/json": object_of(
        ["inputs"],
        id={"type": "string"},
        parameters=object_of([], approach={"type": "integer"}, binary_data_output={"type": "boolean"})["schema"],
        inputs=array_of(_INPUT["schema"]),
        outputs=array_of(object_of(["name"], name={"type": "string"}, parameters={"type": "object"})["schema"]),
    ),
    "application/octet-stream": BINARY,
}


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    served = service.subject.name.rpartition("/")[2]  # Clients put the name in a path.

    def check(name: str, request: Request) -> None:
        if service.sampler is None:
            raise RefusalError(404, "this service has no model (--model none); send logits to /v1/recalibrate")
        if name != served or request.path_params.get("version", "1") != "1":
            raise RefusalError(404, f"no such model or version; this service has {served!r}, version 1")

    @routes.get("")
    @routes.get("/", include_in_schema=False)
    async def server_metadata() -> ServerMetadata:
        return ServerMetadata()

    @routes.get("/health/live", responses=errors(503))
    async def server_live() -> Health:
        return health(service, needs_ready=False)

    @routes.get("/health/ready", responses=errors(503))
    async def server_ready() -> Health:
        return health(service, needs_ready=True)

    @routes.get("/models")
    async def models() -> ModelList:
        return ModelList(models=[served] if service.sampler else [])

    @routes.get("/models/{name}", responses=errors(404, 422))
    @routes.get("/models/{name}/versions/{version}", include_in_schema=False)
    async def model_metadata(name: str, request: Request) -> ModelMetadata:
        """The input may also be UINT8 pixels [N, H, W, 3]. Every model route also answers under `/versions/1`."""
        check(name, request)
        shapes = {"probabilities": [-1, service.subject.classes or -1]}
        types = v2_codec.output_types(fitted=service.active.version.number is not None)
        return ModelMetadata(
            name=served,
            inputs=[TensorMetadata(name="image", datatype="BYTES", shape=[-1])],
            outputs=[TensorMetadata(name=each, datatype=types[each], shape=shapes.get(each, [-1])) for each in types],
        )

    @routes.get("/models/{name}/ready", responses=errors(404, 422, 503))
    @routes.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def model_ready(name: str, request: Request) -> ModelReady:
        check(name, request)
        return ModelReady(name=served, **health(service, needs_ready=True).model_dump())

    @routes.post(
        "/models/{name}/infer",
        response_model=InferResponse,
        responses={200: {"content": {"application/octet-stream": BINARY}}, **errors(404, *BODY_ERRORS)},
        openapi_extra=body(_REQUEST),
    )
    @routes.post("/models/{name}/versions/{version}/infer", include_in_schema=False)
    async def infer(name: str, request: Request) -> Response:
        """One input, of encoded images (BYTES) or pixels (UINT8). Binary tensors work both ways."""
        check(name, request)
        version = service.active.version
        asked: v2_codec.InferRequest

        def parse(data: bytes) -> tuple[list[Picture], Choice]:
            nonlocal asked
            length = request.headers.get(v2_codec.HEADER_LENGTH)
            asked, pictures = v2_codec.parse_request(
                data, length, version.number is not None, service.settings.max_images
            )
            return pictures, Choice.of(version, asked.parameters.approach if asked.parameters else None)

        def render(answer: Answer) -> Response:
            content, length = v2_codec.render_reply(asked, answer, served)
            headers = {} if length is None else {v2_codec.HEADER_LENGTH: str(length)}
            if request.headers.get("accept-encoding") == "gzip":  # Asked for, and not just one of a client's defaults.
                content, headers["Content-Encoding"] = gzip.compress(content, 1), "gzip"
            return Response(content, 200, headers, "application/json" if length is None else "application/octet-stream")

        return await service.pipeline.predict(request, parse, render)

    return routes
