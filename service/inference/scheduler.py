"""Share one predictor between many requests: claim each one's work and memory, and run it off the event loop."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...calibrators.errors import TooLargeError
from ..monitoring.prometheus import Prometheus
from ..settings import Settings
from .admission import Admission, Ticket, Work
from .answer import Answer
from .batcher import Batcher
from .options import ResolvedOptions
from .pending_image import PendingImage, decode_all
from .predictor import Predictor

T = TypeVar("T")

MAX_REQUEST_PIXELS = 2 * 10**9
MAX_ROW_LOGITS = 2**23
MAX_ANSWER_BYTES = 125 * 10**6

# Handing work to a thread and back costs about this much, so shorter work is done on the event loop.
_HAND_OFF_SECONDS = 0.0005


class Scheduler:
    def __init__(self, predictor: Predictor, settings: Settings, threads: int, prometheus: Prometheus) -> None:
        self.admission = Admission(settings.queue_seconds, max_bytes=4 * max(settings.max_body_bytes, 2**25))
        self._predictor, self._prometheus = predictor, prometheus
        # Parsing has its own threads so that a refusal, which needs the parsed request, does not wait in the queue.
        self._parsers, self._decoders = Batcher(self.admission), Batcher(self.admission)
        self._model = Batcher(self.admission, prometheus)
        self._sampling = Work("sampling", _seconds_an_image(predictor))
        few = min(threads, 8)  # Each of these threads may hold a whole decoded image, or a parsed body.
        self.workers = [self._model.work, *[self._parsers.work, self._decoders.work] * few]
        prometheus.watch_queue(lambda: self._model.depth)

    async def predict(self, ticket: Ticket, images: Sequence[PendingImage], options: ResolvedOptions) -> Answer:
        model, start = self._predictor.require_model(), time.perf_counter()
        if (area := sum(image.area for image in images)) > MAX_REQUEST_PIXELS:
            raise TooLargeError(f"{area:,} pixels are over the limit of {MAX_REQUEST_PIXELS:,} a request")
        each_holds = math.prod(model.preprocessing.shape) + _answer_bytes(len(model.labels), options.top_k)
        decoding = [image.work(model.preprocessing) for image in images]
        sampling = [self._sampling] * len(images)
        self.admission.hold(ticket, len(images) * each_holds)
        self.admission.enqueue(ticket, decoding + sampling)

        pixels = await self._run(self._decoders, ticket, decoding, decode_all, images, model.preprocessing)
        self._prometheus.stage("decode", time.perf_counter() - start)
        answers = await self._model.submit(ticket, sampling, self._predictor.answer_pixels, pixels, options)
        return self._predictor.wrap(answers, options)

    async def recalibrate(self, ticket: Ticket, logits: NDArray[np.float32], options: ResolvedOptions) -> Answer:
        rows, passes, classes = logits.shape
        if passes * classes > MAX_ROW_LOGITS:
            raise TooLargeError(f"a row may hold {MAX_ROW_LOGITS:,} logits at most; send fewer passes")
        if rows > (most := MAX_ANSWER_BYTES // _answer_bytes(classes, options.top_k)):
            raise TooLargeError(f"{rows:,} rows are over the limit of {most:,} at this many classes; send fewer")
        scoring = [Work("scoring", 5e-5 + 5e-9 * passes * classes + 3e-7 * classes)] * rows
        self.admission.hold(ticket, logits.nbytes + rows * _answer_bytes(classes, options.top_k))
        self.admission.enqueue(ticket, scoring)

        def score(chosen: Sequence[int]) -> Sequence[Any]:
            return self._predictor.answer_logits(logits[chosen[0] : chosen[-1] + 1], options)

        answers = await self._run(self._decoders, ticket, scoring, score, range(rows))
        return self._predictor.wrap(answers, options, passes)

    async def parse(self, ticket: Ticket, work: Work, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that unpacks or parses a request. Unless it is quick, the admission rule may refuse it."""
        if work.seconds > _HAND_OFF_SECONDS:
            self.admission.enqueue(ticket, [work])
        return await self._call(ticket, work, function, arguments)

    async def render(self, ticket: Ticket, answer: Answer, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(answer, *arguments)`. The work behind the answer is done, so this is never refused."""
        numbers = len(answer.predictions) * (len(answer.predictions[0].probabilities) + 100)
        return await self._call(ticket, Work("rendering", 5e-8 * numbers), function, (answer, *arguments))

    def stop(self) -> None:
        for batcher in (self._parsers, self._decoders, self._model):
            batcher.stop()

    async def _call(self, ticket: Ticket, work: Work, function: Callable[..., T], arguments: Sequence[Any]) -> T:
        (result,) = await self._run(self._parsers, ticket, [work], lambda _: [function(*arguments)], [None])
        return result

    async def _run(
        self,
        batcher: Batcher,
        ticket: Ticket,
        work: Sequence[Work],
        function: Callable[..., Sequence[T]],
        items: Sequence[Any],
        *arguments: Any,
    ) -> list[T]:
        if sum(each.seconds for each in work) > _HAND_OFF_SECONDS:
            return await batcher.submit(ticket, work, function, items, *arguments)
        results = list(function(items, *arguments))
        self.admission.finish(ticket, work)
        return results


def _answer_bytes(classes: int, top_k: int) -> int:
    """About how much JSON one image's answer is."""
    return 25 * (classes + 3 * min(top_k, classes) + 50)


def _seconds_an_image(predictor: Predictor) -> float:
    """A first guess at the model's speed, which also warms it up. Admission follows the real speed from then on."""
    if predictor.model is None:
        return 0
    start = time.perf_counter()
    predictor.model.sample(predictor.model.sampler.probe)
    return time.perf_counter() - start
