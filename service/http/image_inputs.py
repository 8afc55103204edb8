"""The images in a request, in whichever form it carries them, checked against the limits but not yet decoded."""

import base64
import binascii
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX
from numpy.typing import NDArray
from starlette.datastructures import Headers

from ...calibrators.files.arrays import read_npy
from ..inference.pending_image import PendingImage
from .errors import RefusalError
from .multipart import multipart_boundary, split_parts
from .request_body import is_json, json_object

_DATA_URL = re.compile(r"\s*data:[^,]{0,200},")
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")


def from_body(body: bytes, headers: Headers, most: int) -> list[PendingImage]:
    """The bytes decide the form, since `curl --data-binary` calls everything a form. A claim of JSON must be true."""
    if not body:
        raise RefusalError(422, 'the body is empty; send an image\'s bytes, multipart files or {"images": [base64]}')
    if boundary := multipart_boundary(headers):
        return _from_parts(body, boundary, most)
    if is_json(body):
        images = json_object(body).get("images")
        if not isinstance(images, list):
            raise RefusalError(422, 'the JSON body must be {"images": [base64, ...]}')
        return from_base64(images, most)
    if "json" in headers.get("content-type", "").lower():
        raise RefusalError(400, "Content-Type says JSON, and the body is not; for an image's bytes, send its own type")
    if body.startswith(MAGIC_PREFIX):
        return from_array(read_npy(io.BytesIO(body), len(body)), most)
    return from_encoded([body], most)


def from_encoded(files: Sequence[bytes], most: int) -> list[PendingImage]:
    check_count(len(files), most)
    return [PendingImage.from_bytes(f"image {index}", data) for index, data in enumerate(files)]


def from_base64(texts: Sequence[Any], most: int) -> list[PendingImage]:
    check_count(len(texts), most)
    return from_encoded([_from_base64(f"image {index}", text) for index, text in enumerate(texts)], most)


def from_array(array: NDArray[Any], most: int) -> list[PendingImage]:
    images = array[None] if array.ndim == 3 and array.shape[2] == 3 else array
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3) or 0 in images.shape[1:]:
        raise RefusalError(422, f"pixels must be uint8 shaped [N, H, W, 3], not {array.dtype} {list(array.shape)}")
    check_count(len(images), most)
    return [PendingImage.from_pixels(f"image {index}", image) for index, image in enumerate(images)]


def check_count(count: int, most: int) -> None:
    if count == 0:
        raise RefusalError(422, "the request holds no image")
    if count > most:
        raise RefusalError(413, f"{count} images are over the limit of {most} a request; send fewer at once")


def _from_parts(body: bytes, boundary: bytes, most: int) -> list[PendingImage]:
    parts = split_parts(body, boundary, most)
    check_count(len(parts), most)
    return [
        PendingImage.from_bytes(f"image {i} ({(part.filename or part.name)[:100]!r})", part.read())
        for i, part in enumerate(parts)
    ]


def _from_base64(name: str, text: Any) -> bytes:
    """With or without a `data:` prefix, line breaks and padding, in either alphabet."""
    if not isinstance(text, str):
        raise RefusalError(422, f"{name} must be a base64 string, not {str(text)[:20]}")
    start = prefix.end() if (prefix := _DATA_URL.match(text)) else 0
    digits = text[start:].encode(errors="replace").translate(_TO_STANDARD_BASE64, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error:
        raise RefusalError(422, f"{name} is not base64; send the file's bytes, as no URL or path is fetched") from None
