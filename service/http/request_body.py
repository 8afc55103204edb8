"""Request bodies as bounded bytes, streamed and unpacked. Nothing here knows what they mean."""

import asyncio
import codecs
import time
import zlib
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from ...calibrators.files.arrays import parse_json
from ..inference.admission import Work
from ..wiring import Service
from . import connection
from .errors import RefusalError

T = TypeVar("T")

# Once parsed, a JSON value takes up to 80 bytes, and no other thread runs while it is being read.
MAX_JSON_VALUES = 2_000_000
MIN_BYTES_A_SECOND = 8 * 2**10

# The memory that a request takes however small its body is.
_REQUEST_BYTES = 2**16


async def read_body(request: Request, service: Service, limit: int | None = None) -> bytes:
    """The whole body, unpacked. Its bytes are claimed from admission as they arrive."""
    start, limit = time.perf_counter(), limit or service.settings.max_body_bytes
    scheduler, ticket = service.scheduler, request.state.ticket
    compressed = is_compressed(request.headers)
    scheduler.admission.hold(ticket, _REQUEST_BYTES)
    pieces = []
    async for chunk in chunks(request, limit):
        scheduler.admission.hold(ticket, len(chunk))
        pieces.append(chunk)
    body = b"".join(pieces)
    if compressed:
        body = await scheduler.parse(ticket, Work("gzip", 1e-3 + 1e-8 * len(body)), decompress, body, limit)
        scheduler.admission.hold(ticket, len(body))
    service.prometheus.stage("read", time.perf_counter() - start)
    return body


def parsing_work(body: bytes) -> Work:
    """JSON and multipart bodies have to be scanned, and the others little more than copied."""
    if body.startswith(b"--"):
        return Work("multipart", 5e-9 * len(body))
    return Work("JSON", 5e-9 * len(body)) if is_json(body) else Work("binary", 5e-10 * len(body))


async def chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """Stream a body, refusing one that is too large, or that falls too far behind the slowest rate that we accept."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large(limit)
    now, patience = asyncio.get_running_loop().time, connection.PATIENCE_SECONDS
    size, seconds_left, has_more = 0, patience, True
    while has_more:
        start = now()
        try:
            async with asyncio.timeout(seconds_left):
                message = await request.receive()
        except TimeoutError:
            raise RefusalError(
                408, f"the body stopped, or came too slowly, for {patience:g} s; send it again"
            ) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, has_more = message["body"], message["more_body"]
        if (size := size + len(chunk)) > limit:
            raise too_large(limit)
        seconds_left = min(patience, seconds_left - (now() - start) + len(chunk) / MIN_BYTES_A_SECOND)
        yield chunk


async def unless_abandoned(request: Request, work: Awaitable[T]) -> T:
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


def is_json(body: bytes) -> bool:
    return body[:256].removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))


def json_object(body: bytes) -> dict[str, Any]:
    if len(body) > MAX_JSON_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise RefusalError(413, f"a JSON body may hold {MAX_JSON_VALUES:,} values at most; send binary data instead")
    if not isinstance(content := parse_json(body), dict):
        raise RefusalError(422, "the JSON body must be an object; see /docs for its keys")
    return content


def too_large(limit: int) -> RefusalError:
    return RefusalError(413, f"the body is over the limit of {limit:,} bytes; send less at once")
