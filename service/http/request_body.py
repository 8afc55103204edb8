"""Request bodies as bounded bytes: streamed, unpacked and split into parts. Nothing here knows what they mean."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from ...calibrators.files.arrays import parse_json
from ..errors import RefusalError

T = TypeVar("T")

IDLE_SECONDS = 30
# Parsed, a JSON value takes up to 80 bytes, and holds up every other thread while it is read.
MAX_JSON_VALUES = 2_000_000


async def chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """Refuses a declared length before reading anything, and a chunked body as soon as it passes the limit."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    stream, size = request.stream(), 0
    while True:
        try:
            async with asyncio.timeout(IDLE_SECONDS):
                chunk = await anext(stream, b"")
        except TimeoutError:
            raise RefusalError(408, f"no part of the body came for {IDLE_SECONDS} seconds; send it again") from None
        if not chunk:
            return
        if (size := size + len(chunk)) > limit:
            raise too_large(limit)
        yield chunk


async def unless_abandoned(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancel `work` if the caller hangs up. The body must have been read."""
    task, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    hang_up.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if hang_up.done():
            raise ClientDisconnect from None
        raise
    finally:
        hang_up.cancel()


def is_compressed(headers: Headers) -> bool:
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise RefusalError(415, "Content-Encoding must be gzip, deflate or absent")
    return encoding != "identity"


def decompress(body: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Takes both gzip and deflate.
    try:
        data = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise RefusalError(400, f"the body is not compressed as Content-Encoding says: {error}") from None
    if len(data) > limit:
        raise too_large(limit)
    if not inflater.eof or inflater.unused_data:
        raise RefusalError(400, "the compressed body is truncated, or has bytes after its end")
    return data


def json_object(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise RefusalError(413, f"a JSON body may hold {MAX_JSON_VALUES:,} values at most; send binary data instead")
    if not isinstance(content := parse_json(body), dict):
        raise RefusalError(422, "the JSON body must be an object; see /docs for its keys")
    return content


def too_large(limit: int) -> RefusalError:
    return RefusalError(413, f"the body is over the limit of {limit:,} bytes; send less at once")


def multipart_boundary(headers: Headers) -> bytes | None:
    kind, options = parse_options_header(headers.get("content-type"))
    return options.get(b"boundary") if kind.lower() == b"multipart/form-data" else None


@dataclass
class Part:
    file: IO[bytes]
    name: str = ""
    filename: str = ""


class PartSplitter:
    """Writes each part of a multipart body, as it arrives, to a file from `open_file`."""

    def __init__(self, boundary: bytes, open_file: Callable[[], IO[bytes]], most: int) -> None:
        self._open_file, self._most = open_file, most
        self._parts: list[Part] = []
        self._header = bytearray()
        self._ended = False
        callbacks: Any = {
            "on_part_begin": self._begin,
            "on_header_value": lambda data, start, end: self._header.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_part_data": lambda data, start, end: self._parts[-1].file.write(data[start:end]),
            "on_end": self._end,
        }
        try:
            self._parser = MultipartParser(boundary, callbacks)
        except FormParserError as error:
            raise _malformed(error) from None

    def write(self, data: bytes) -> None:
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _malformed(error) from None

    def finish(self) -> list[Part]:
        if not self._ended:
            raise _malformed("it ends before its closing boundary")
        del self._parser  # It refers back to us, and the cycle would keep the files until the next collection.
        return self._parts

    def _begin(self) -> None:
        if len(self._parts) == self._most:
            raise RefusalError(413, f"the body has more than the limit of {self._most} parts; send fewer at once")
        self._parts.append(Part(self._open_file()))

    def _end_header(self) -> None:
        kind, options = parse_options_header(bytes(self._header))
        self._header.clear()
        if kind == b"form-data":
            part = self._parts[-1]
            part.name, part.filename = (
                options.get(key, b"").decode(errors="replace") for key in (b"name", b"filename")
            )

    def _end(self) -> None:
        self._ended = True


def _malformed(cause: object) -> RefusalError:
    return RefusalError(400, f"the multipart body is malformed: {cause}")
