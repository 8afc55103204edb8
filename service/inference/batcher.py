"""Run waiting work in short batches, in the order that admission gave it. A batch never waits to fill."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ..errors import WorkerStoppedError
from ..monitoring.prometheus import Prometheus
from .admission import Admission, Ticket, Work

Result = TypeVar("Result")

# A batch closes once it holds this much work, so a request that goes to the front waits about this long at most.
_BATCH_SECONDS = 0.025

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    ticket: Ticket
    call: tuple[Callable[..., Sequence[Any]], tuple[Any, ...]]
    """The function and its other arguments. Jobs share a batch only where these are equal."""
    items: Sequence[Any]
    work: Sequence[Work]
    future: asyncio.Future[list[Any]]
    submitted: float = field(default_factory=time.perf_counter)
    taken: int = 0
    results: dict[int, Any] = field(default_factory=dict)


class _Piece(NamedTuple):
    job: _Job
    rows: slice


class Batcher:
    """Each thread that calls `work` becomes one of its workers."""

    def __init__(self, admission: Admission, prometheus: Prometheus | None = None) -> None:
        self._admission, self._prometheus = admission, prometheus
        self._jobs: list[_Job] = []
        self._busy = 0
        self._is_stopped = False
        self._changed = threading.Condition()

    @property
    def depth(self) -> int:
        with self._changed:
            return sum(len(job.items) - job.taken for job in self._jobs)

    async def submit(
        self,
        ticket: Ticket,
        work: Sequence[Work],
        function: Callable[..., Sequence[Result]],
        items: Sequence[Any],
        *arguments: Any,
    ) -> list[Result]:
        """Give `function(items, *arguments)`, which has one result for each item, as `work` has one entry.

        The items may be split over batches, and share them with other callers' items. Cancelling drops the rest.
        """
        job = _Job(ticket, (function, arguments), items, work, asyncio.get_running_loop().create_future())
        with self._changed:
            if self._is_stopped:
                raise WorkerStoppedError
            self._jobs.append(job)
            self._changed.notify()
        try:
            return await job.future
        finally:
            if job.taken < len(items):
                with self._changed, suppress(ValueError):
                    self._jobs.remove(job)

    def work(self) -> None:
        """A worker's loop. It ends on `stop`, or when the device has died."""
        try:
            while self._run_next_batch():
                pass
        except WorkerStoppedError:
            log.exception("the model's worker has died")
        finally:
            self.stop()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            for job in self._jobs:
                _settle(job, WorkerStoppedError())
            self._changed.notify_all()

    def _run_next_batch(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_stopped)
            if self._is_stopped:
                return False
            batch = self._take()
            self._busy += 1
            if self._jobs:
                self._changed.notify()
        try:
            self._run(batch)
        finally:
            with self._changed:
                self._busy -= 1
        return True

    def _take(self) -> list[_Piece]:
        batch: list[_Piece] = []
        room = _BATCH_SECONDS
        for job in sorted(self._jobs, key=lambda job: job.ticket.place):
            first = job.taken
            if batch and job.call != batch[0].job.call:
                break
            while job.taken < len(job.items) and room > 0:
                room -= self._admission.expected(*job.work[job.taken])
                if room > 0 or (job.taken == first and not batch):  # Only a batch's first item may overrun it.
                    job.taken += 1
            if job.taken > first:
                batch.append(_Piece(job, slice(first, job.taken)))
            if job.taken < len(job.items):
                break
            self._jobs.remove(job)
        return batch

    def _run(self, batch: list[_Piece]) -> None:
        function, arguments = batch[0].job.call
        items = [item for job, rows in batch for item in job.items[rows]]
        start = time.perf_counter()
        try:
            results = iter(function(items, *arguments))
        except Exception as error:
            return self._fail(batch, error)
        seconds = time.perf_counter() - start
        # Workers that run side by side clear the backlog that many times faster.
        self._admission.learn((work for job, rows in batch for work in job.work[rows]), seconds / self._busy)
        if self._prometheus:
            waits = [start - job.submitted for job, rows in batch if rows.start == 0]
            self._prometheus.batch(len(items), seconds, waits)
        for job, rows in batch:
            self._admission.finish(job.ticket, job.work[rows])
            job.results.update(zip(range(rows.start, rows.stop), results, strict=False))
            if len(job.results) == len(job.items):
                _settle(job, [job.results[index] for index in range(len(job.items))])
        return None

    def _fail(self, batch: list[_Piece], error: Exception) -> None:
        """Run each caller's piece again alone, so that a bad item fails only the caller who sent it."""
        if len(batch) > 1 and not isinstance(error, WorkerStoppedError):
            for piece in batch:
                self._run([piece])
            return
        for job, _ in batch:
            _settle(job, error)
        if isinstance(error, WorkerStoppedError):
            raise error


def _settle(job: _Job, outcome: list[Any] | Exception) -> None:
    def deliver() -> None:
        if job.future.done():
            return
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)

    with suppress(RuntimeError):  # The event loop has closed, so nobody is waiting.
        job.future.get_loop().call_soon_threadsafe(deliver)
