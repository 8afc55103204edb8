"""The Open Inference Protocol's request and reply, in JSON or with the binary tensor extension."""

import gzip
import math
import struct
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from ...calibrators.errors import describe_problems
from ..inference.answer import Answer
from ..inference.options import Options
from ..inference.pending_image import PendingImage
from . import image_inputs
from .errors import RefusalError
from .request_body import json_object

HEADER_LENGTH = "Inference-Header-Content-Length"

_DATATYPES = {"f": "FP64", "i": "INT64", "b": "BOOL", "U": "BYTES"}
_UNSUPPORTED = ("classification", "shared_memory_region")


class Parameters(BaseModel, extra="allow"):
    binary_data_output: bool = False
    binary_data: bool | None = None
    binary_data_size: int | None = Field(default=None, ge=0)


class Input(BaseModel):
    name: str
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=4)
    datatype: str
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
    headers: dict[str, str]


def parse_request(
    body: bytes, header_length: str | None, most: int
) -> tuple[InferRequest, Options, list[PendingImage]]:
    if header_length is not None and not (
        header_length.isdecimal() and len(header_length) < 12 and int(header_length) <= len(body)
    ):
        raise RefusalError(400, f"{HEADER_LENGTH} must be the length of the JSON at the start of the body")
    split = len(body) if header_length is None else int(header_length)
    if body and not split:  # A raw binary request: the body is the one input, and every output is binary.
        request = InferRequest.model_construct(inputs=[], parameters=Parameters(binary_data_output=True))
        return request, Options(), image_inputs.from_encoded([body], most)
    try:
        request = InferRequest.model_validate(json_object(body[:split]))
        given = request.parameters.model_extra or {} if request.parameters else {}
        options = Options(**{name: value for name, value in given.items() if name in Options.model_fields})
    except ValidationError as error:
        raise RefusalError(400, describe_problems(error.errors())) from None
    for parameters in [request.inputs[0].parameters, *(output.parameters for output in request.outputs or [])]:
        if asked := [name for name in _UNSUPPORTED if getattr(parameters, name, None)]:
            raise RefusalError(400, f"the {asked[0]} parameter is not supported; ask for `label` and `probabilities`")
    return request, options, _images(request.inputs[0], body[split:], most)


def output_tensors(answer: Answer) -> dict[str, NDArray[Any]]:
    """A tensor for each field of the images' answers, with a row for each image. A field that is null has none."""
    rows = [vars(each) | (vars(each.ood) if each.ood else {}) for each in answer.predictions]
    for row in rows:
        del row["top"], row["ood"]
        row["ood_flagged"], row["audit_id"] = row.pop("flagged", None), row["audit_id"] or ""
        if (classes := row["prediction_set"]) is not None:
            row["prediction_set"] = np.zeros(len(row["probabilities"]), bool)
            row["prediction_set"][[each.class_index for each in classes]] = True
    names = ["probabilities", *(name for name, value in rows[0].items() if value is not None)]
    return {name: np.array([row[name] for row in rows]) for name in dict.fromkeys(names)}


def datatype(tensor: NDArray[Any]) -> str:
    return _DATATYPES[tensor.dtype.kind]


def render_reply(answer: Answer, request: InferRequest, model_name: str, compress: bool) -> Reply:
    tensors = output_tensors(answer)
    all_binary = (request.parameters or Parameters()).binary_data_output
    outputs, blobs = [], []
    for output in request.outputs or [Output(name=name) for name in tensors]:
        if (array := tensors.get(output.name)) is None:
            raise RefusalError(400, f"there is no output {output.name[:40]!r} now; there are {', '.join(tensors)}")
        described = {"name": output.name, "datatype": datatype(array), "shape": array.shape}
        binary = output.parameters and output.parameters.binary_data
        if all_binary if binary is None else binary:
            blobs.append(_to_bytes(array))
            outputs.append(described | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            outputs.append(described | {"data": array.reshape(-1).tolist()})
    used = answer.calibration
    parameters = {"calibration_version": used.version or 0, "method": used.method, "approach": used.approach}
    identity = {"model_name": model_name, "model_version": "1"} | ({} if request.id is None else {"id": request.id})
    header = orjson.dumps({**identity, "parameters": parameters, "outputs": outputs})
    content, headers = b"".join([header, *blobs]), {"Content-Type": "application/json"}
    if blobs:
        headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
    return (
        Reply(gzip.compress(content, 1), headers | {"Content-Encoding": "gzip"})
        if compress
        else Reply(content, headers)
    )


def _images(tensor: Input, binary: bytes, most: int) -> list[PendingImage]:
    if tensor.datatype not in ("BYTES", "UINT8"):
        raise RefusalError(
            400,
            f"the input is {tensor.datatype[:20]}, but this service resizes and normalises images itself; send image "
            f"files as BYTES, or their pixels from 0 to 255 as UINT8 [N, H, W, 3]",
        )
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
    if array.dtype.kind != "U":
        return array.tobytes()
    return b"".join(struct.pack("<I", len(encoded)) + encoded for encoded in map(str.encode, array.tolist()))
