"""A request's way through the service: read, decode off the event loop, batch, then answer, each step bounded."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from starlette.requests import Request

from ...calibrators.cores import use_cores
from ...calibrators.files.checks import Logits
from ...models.images.preprocessing import Pixels, Preprocessing
from ..calibration.compatibility import Subject
from ..errors import RefusalError
from ..http.image_inputs import Picture
from ..http.request_body import chunks, decompress, is_compressed, unless_abandoned
from ..monitoring.prometheus import Telemetry
from ..settings import Settings
from .admission import Budget
from .answer import Answer, Choice, Table, score
from .batcher import Batcher

T = TypeVar("T")
Take = Callable[[int], None]

MAX_REQUEST_PIXELS = 2 * 10**9

# Work below these sizes takes a few milliseconds, and has threads of its own so as never to wait behind a photograph.
_LIGHT_BYTES = 2**18
_LIGHT_PIXELS = 2**20
# Rendering this many probabilities is quicker than handing them to a thread.
_INLINE_VALUES = 4096
# What a request or an image costs however small it is, in bytes and in pixels.
_REQUEST_OVERHEAD = 2**16
_IMAGE_OVERHEAD = 2**14


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        subject: Subject,
        telemetry: Telemetry,
        model: tuple[Preprocessing, Batcher[Choice]] | None,
        threads: int,
    ) -> None:
        self._settings, self._subject, self._telemetry, self._model = settings, subject, telemetry, model
        self._light = ThreadPoolExecutor(min(threads, 4), "light", use_cores, (1,))
        # Few, since each may hold a whole decoded image.
        self._heavy = ThreadPoolExecutor(min(threads, 8), "heavy", use_cores, (threads,))
        self._bytes = Budget(4 * max(settings.max_body_bytes, 2**25), "too many large bodies are in progress")
        self._pixels = Budget(2 * MAX_REQUEST_PIXELS, "too many images are waiting to be decoded")

    async def predict(
        self,
        request: Request,
        parse: Callable[[bytes], tuple[Sequence[Picture], Choice]],
        render: Callable[[Answer], T],
    ) -> T:
        if self._model is None:
            raise RefusalError(409, "this service has no model (--model none); send logits to /v1/recalibrate")
        preprocessing, batcher = self._model
        batcher.admit(1)

        def prepare(body: bytes) -> tuple[Sequence[Picture], Choice, list[Pixels]]:
            pictures, choice = parse(body)
            if (area := sum(picture.area for picture in pictures)) > MAX_REQUEST_PIXELS:
                raise RefusalError(413, f"{area:,} pixels are over the limit of {MAX_REQUEST_PIXELS:,} a request")
            batcher.admit(len(pictures))
            is_light = _cost(pictures, preprocessing) <= _LIGHT_PIXELS
            return pictures, choice, _decode_some(pictures, preprocessing) if is_light else []

        async def answer(body: bytes, take: Take) -> T:
            start = time.perf_counter()
            pictures, choice, decoded = await self._off_loop(prepare, body)
            with self._pixels.account() as take_pixels:
                take_pixels(_cost(pictures[len(decoded) :], preprocessing))
                take(len(pictures) * int(np.prod(preprocessing.shape)))
                while len(decoded) < len(pictures):  # A little at a time, so that requests take turns here too.
                    rest = pictures[len(decoded) :]
                    decoded += await asyncio.wrap_future(self._heavy.submit(_decode_some, rest, preprocessing))
            self._telemetry.stage("decode", time.perf_counter() - start)
            table = await batcher.submit(np.stack(decoded), choice)

            def finish() -> T:
                assert self._subject.passes is not None
                return render(self._record(table, choice, self._subject.passes))

            return finish() if table.size <= _INLINE_VALUES else await asyncio.wrap_future(self._heavy.submit(finish))

        with self._bytes.account() as take:
            return await unless_abandoned(request, answer(await self._read(request, take), take))

    async def recalibrate(
        self, request: Request, parse: Callable[[bytes], Logits], choice: Choice, render: Callable[[Answer], T]
    ) -> T:
        def answer(body: bytes) -> T:
            logits = parse(body)
            return render(self._record(score(logits.values, choice), choice, logits.values.shape[1]))

        with self._bytes.account() as take:
            return await unless_abandoned(request, self._off_loop(answer, await self._read(request, take)))

    async def _read(self, request: Request, take: Take) -> bytes:
        start, limit = time.perf_counter(), self._settings.max_body_bytes
        compressed = is_compressed(request.headers)
        take(_REQUEST_OVERHEAD)
        pieces = []
        async for chunk in chunks(request, limit):
            take(len(chunk))
            pieces.append(chunk)
        body = b"".join(pieces)
        if compressed:
            body = await asyncio.wrap_future(self._heavy.submit(decompress, body, limit))
            take(len(body))
        self._telemetry.stage("read", time.perf_counter() - start)
        return body

    async def _off_loop(self, work: Callable[[bytes], T], body: bytes) -> T:
        return await asyncio.wrap_future((self._light if len(body) <= _LIGHT_BYTES else self._heavy).submit(work, body))

    def _record(self, table: Table, choice: Choice, passes: int) -> Answer:
        answer = Answer.of(table, self._subject, choice, passes, self._settings.ood_percentile)
        self._telemetry.answered(answer)
        return answer


def _cost(pictures: Sequence[Picture], preprocessing: Preprocessing) -> int:
    return sum(picture.area + preprocessing.size**2 + _IMAGE_OVERHEAD for picture in pictures)


def _decode_some(pictures: Sequence[Picture], preprocessing: Preprocessing) -> list[Pixels]:
    """At least one, and as many more as fit in a short turn."""
    decoded, deadline = [], time.perf_counter() + 0.02
    for picture in pictures:
        decoded.append(picture.decode(preprocessing))
        if time.perf_counter() > deadline:
            break
    return decoded
