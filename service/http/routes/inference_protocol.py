"""The Open Inference Protocol (KServe V2) over REST: a thin adapter on the same prediction path."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from ... import VERSION
from ...errors import NoModelError
from ...inference.options import Options
from ...wiring import Service
from .. import v2_codec
from ..errors import RefusalError
from ..request_body import parsing_work, read_body, unless_abandoned
from .health import health
from .schemas import BINARY, BODY_ERRORS, Health, array_of, body, errors, object_of


class ServerMetadata(BaseModel):
    name: str = "calibserve"
    version: str = VERSION
    extensions: list[str] = ["binary_tensor_data", "model_configuration"]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]

    def as_configuration(self) -> dict[str, Any]:
        data_type = "TYPE_" + self.datatype.replace("BYTES", "STRING")
        return {"name": self.name, "data_type": data_type, "format": "FORMAT_NONE", "dims": self.shape}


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
        parameters=object_of([], **Options.model_json_schema()["properties"], binary_data_output={"type": "boolean"})[
            "schema"
        ],
        inputs=array_of(_INPUT["schema"]),
        outputs=array_of(object_of(["name"], name={"type": "string"}, parameters={"type": "object"})["schema"]),
    ),
    "application/octet-stream": BINARY,
}


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    predictor, scheduler = service.predictor, service.scheduler
    served = predictor.name.rpartition("/")[2]  # Clients put the name in a path.

    def check(name: str, request: Request) -> None:
        if service.model is None:
            raise RefusalError(404, str(NoModelError()))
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
        return ModelList(models=[served] if service.model else [])

    @routes.get("/models/{name}", responses=errors(404, 422))
    @routes.get("/models/{name}/versions/{version}", include_in_schema=False)
    async def model_metadata(name: str, request: Request) -> ModelMetadata:
        """The input may also be UINT8 pixels [N, H, W, 3]. Every model route also answers under `/versions/1`."""
        check(name, request)
        tensors = v2_codec.output_tensors(predictor.example_answer())
        return ModelMetadata(
            name=served,
            inputs=[TensorMetadata(name="image", datatype="BYTES", shape=[-1])],
            outputs=[
                TensorMetadata(name=each, datatype=v2_codec.datatype(tensor), shape=[-1, *tensor.shape[1:]])
                for each, tensor in tensors.items()
            ],
        )

    @routes.get("/models/{name}/config", responses=errors(404, 422))
    @routes.get("/models/{name}/versions/{version}/config", include_in_schema=False)
    async def model_configuration(name: str, request: Request) -> dict[str, Any]:
        """The metadata again, in the form that Triton's clients ask for."""
        metadata = await model_metadata(name, request)
        return {
            "name": metadata.name,
            "platform": metadata.platform,
            "max_batch_size": 0,  # To Triton this means that the shapes below include the batch.
            "input": [tensor.as_configuration() for tensor in metadata.inputs],
            "output": [tensor.as_configuration() for tensor in metadata.outputs],
        }

    @routes.get("/models/{name}/ready", responses=errors(404, 422, 503))
    @routes.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def model_ready(name: str, request: Request) -> ModelReady:
        check(name, request)
        return ModelReady(name=served, **health(service, needs_ready=True).model_dump())

    @routes.post(
        "/models/{name}/infer",
        response_model=InferResponse,
        responses={200: {"content": {"application/octet-stream": BINARY}}, **errors(404, 500, *BODY_ERRORS)},
        openapi_extra=body(_REQUEST),
    )
    @routes.post("/models/{name}/versions/{version}/infer", include_in_schema=False)
    async def infer(name: str, request: Request) -> Response:
        """One input, of encoded images (BYTES) or pixels (UINT8). Binary tensors work both ways."""
        check(name, request)
        ticket, data = request.state.ticket, await read_body(request, service)
        header_length, most = request.headers.get(v2_codec.HEADER_LENGTH), service.settings.max_images
        asked, options, images = await scheduler.parse(
            ticket, parsing_work(data), v2_codec.parse_request, data, header_length, most
        )
        answer = await unless_abandoned(request, scheduler.predict(ticket, images, predictor.resolve(options)))
        compress = request.headers.get("accept-encoding") == "gzip"  # A list of encodings is only a client's default.
        content, headers = await scheduler.render(ticket, answer, v2_codec.render_reply, asked, served, compress)
        return Response(content, headers=headers)

    return routes
