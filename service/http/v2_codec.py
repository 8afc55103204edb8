"""The Open Inference Protocol's request and reply, in JSON or with the binary tensor extension."""

import math
import struct
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from ...calibrators.scores import SCORES
from ..errors import RefusalError
from ..inference.answer import Answer
from . import image_inputs
from .request_body import json_object

HEADER_LENGTH = "Inference-Header-Content-Length"

_NEED_A_FIT = {**{f"{score}_percentile": "FP64" for score in SCORES}, "ood_flagged": "BOOL"}
_ALWAYS = {
    "probabilities": "FP64",
    "label": "BYTES",
    "class_index": "INT64",
    "confidence": "FP64",
    **dict.fromkeys(SCORES, "FP64"),
}
_UNSUPPORTED = ("classification", "shared_memory_region")


class Parameters(BaseModel, extra="allow"):
    approach: int | None = Field(default=None, ge=1, le=3)
    binary_data_output: bool = False
    binary_data: bool | None = None
    binary_data_size: int | None = Field(default=None, ge=0)


class Input(BaseModel):
    name: str
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=4)
    datatype: Literal["BYTES", "UINT8"]
    data: list[Any] | None = None
    parameters: Parameters | None = None


class Output(BaseModel):
    name: str
    parameters: Parameters | None = None


class InferRequest(BaseModel):
    id: str | None = None
    parameters: Parameters | None = None
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: list[Output] | None = Field(default=None, max_length=32)


class Reply(NamedTuple):
    content: bytes
    header_length: int | None
    """Where the JSON ends, if binary tensors follow it."""


def output_types(fitted: bool) -> dict[str, str]:
    return _ALWAYS | _NEED_A_FIT if fitted else _ALWAYS


def parse_request(
    body: bytes, header_length: str | None, fitted: bool, most: int
) -> tuple[InferRequest, list[image_inputs.Picture]]:
    if header_length is not None and not (
        header_length.isdecimal() and len(header_length) < 12 and int(header_length) <= len(body)
    ):
        raise RefusalError(400, f"{HEADER_LENGTH} must be the length of the JSON at the start of the body")
    split = len(body) if header_length is None else int(header_length)
    try:
        request = InferRequest.model_validate(json_object(body[:split]))
    except ValidationError as error:
        first = error.errors()[0]
        raise RefusalError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    for parameters in [request.inputs[0].parameters, *(output.parameters for output in request.outputs or [])]:
        if asked := [name for name in _UNSUPPORTED if getattr(parameters, name, None)]:
            raise RefusalError(400, f"the {asked[0]} parameter is not supported; ask for `label` and `probabilities`")
    if unknown := [output.name[:40] for output in request.outputs or [] if output.name not in output_types(fitted)]:
        raise RefusalError(
            400, f"there is no output {unknown[0]!r} at present; there are {', '.join(output_types(fitted))}"
        )
    return request, _pictures(request.inputs[0], body[split:], most)


def render_reply(request: InferRequest, answer: Answer, model_name: str) -> Reply:
    best = answer.probabilities.argmax(1)
    values: dict[str, Any] = {
        "probabilities": answer.probabilities,
        "label": np.array([answer.label(index) for index in best], object),
        "class_index": best,
        "confidence": answer.probabilities.max(1),
        **answer.scores,
        **{f"{name}_percentile": each for name, each in answer.percentiles.items()},
        "ood_flagged": answer.flagged,
    }
    types = output_types(fitted=answer.flagged is not None)
    all_binary = (request.parameters or Parameters()).binary_data_output
    outputs, blobs = [], []
    for output in request.outputs or [Output(name=name) for name in types]:
        array, binary = values[output.name], output.parameters and output.parameters.binary_data
        described = {"name": output.name, "datatype": types[output.name], "shape": array.shape}
        if all_binary if binary is None else binary:
            blobs.append(_to_bytes(array))
            outputs.append(described | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            outputs.append(described | {"data": array.reshape(-1).tolist()})
    version, approach = answer.choice
    used = {"calibration_version": version.number or 0, "method": version.calibration.method, "approach": int(approach)}
    identity = {"model_name": model_name, "model_version": "1"} | ({} if request.id is None else {"id": request.id})
    header = orjson.dumps({**identity, "parameters": used, "outputs": outputs})
    return Reply(b"".join([header, *blobs]), len(header) if blobs else None)


def _pictures(tensor: Input, binary: bytes, most: int) -> list[image_inputs.Picture]:
    size = tensor.parameters and tensor.parameters.binary_data_size
    if (size or 0) != len(binary):
        raise RefusalError(400, f"binary_data_size is {size or 0}, and {len(binary)} bytes follow the JSON")
    if (size is None) == (tensor.data is None):
        raise RefusalError(400, "the input needs either `data` or the parameter binary_data_size")
    count = math.prod(tensor.shape)
    items: Any
    if tensor.datatype == "BYTES":
        image_inputs.check_count(count, most)
        items = list(_flatten(tensor.data) if size is None else _split(binary, count))
    else:
        items = _as_pixels(tensor.data) if size is None else np.frombuffer(binary, np.uint8)
    if len(items) != count:
        raise RefusalError(400, f"shape {tensor.shape} needs {count} elements, and the input has {len(items)}")
    if tensor.datatype == "UINT8":
        image_inputs.check_count(min(count, 1), most)
        return image_inputs.from_array(items.reshape(tensor.shape), most)
    return image_inputs.from_base64(items, most) if size is None else image_inputs.from_encoded(items, most)


def _flatten(data: Any) -> Iterator[Any]:
    for item in data:
        yield from _flatten(item) if isinstance(item, list) else [item]


def _as_pixels(data: Any) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(bytes(_flatten(data)), np.uint8)
    except (TypeError, ValueError):
        raise RefusalError(400, "UINT8 data must be whole numbers from 0 to 255") from None


def _split(binary: bytes, count: int) -> Iterator[bytes]:
    """Each BYTES element is its length in four bytes, and then itself."""
    end = 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(binary[end:start], "little")
        yield binary[start:end]
    if end != len(binary):
        raise RefusalError(400, f"the binary data are not {count} length-prefixed BYTES element(s), as the shape says")


def _to_bytes(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(encoded)) + encoded for encoded in map(str.encode, array))
