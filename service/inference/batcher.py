"""Gather waiting images into batches for one worker thread. It never waits for a batch to fill."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import OverloadedError, RefusalError

Rows: TypeAlias = NDArray[Any]
Context = TypeVar("Context")

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job(Generic[Context]):
    rows: Rows
    context: Context
    future: asyncio.Future[Rows]
    submitted: float = field(default_factory=time.perf_counter)
    taken: int = 0
    results: list[Rows] = field(default_factory=list)

    @property
    def waiting(self) -> int:
        return len(self.rows) - self.taken


class BatchReport(NamedTuple):
    size: int
    seconds: float
    waits: list[float]
    """How long each request that began in this batch had waited."""


class Batcher(Generic[Context]):
    """Requests take turns, so a large one delays a small one by a batch at most."""

    def __init__(
        self,
        run: Callable[[Sequence[tuple[Rows, Context]]], Sequence[Rows]],
        *,
        batch_size: int,
        max_backlog: int,
        is_healthy: Callable[[], bool],
        report: Callable[[BatchReport], None],
    ) -> None:
        self._run, self._is_healthy, self._report = run, is_healthy, report
        self._batch_size, self._max_backlog = batch_size, max_backlog
        self._jobs: deque[_Job[Context]] = deque()
        self._changed = threading.Condition()
        self.is_alive = True

    @property
    def depth(self) -> int:
        with self._changed:
            return sum(job.waiting for job in self._jobs)

    def admit(self, count: int) -> None:
        """Refuse a request that would wait too long. Taking turns, it waits for `count` rows of each other at most."""
        with self._changed:
            if not self.is_alive:
                raise _dead()
            if sum(min(job.waiting, count) for job in self._jobs) >= self._max_backlog:
                raise OverloadedError("the queue for the model is full")

    async def submit(self, rows: Rows, context: Context) -> Rows:
        """Cancelling this takes whatever has not been computed out of the queue."""
        job = _Job(rows, context, asyncio.get_running_loop().create_future())
        with self._changed:
            self.admit(len(rows))
            self._jobs.append(job)
            self._changed.notify()
        try:
            return await job.future
        finally:
            if job.waiting:
                with self._changed, suppress(ValueError):
                    self._jobs.remove(job)

    def work(self) -> None:
        """The worker's loop. It ends when the device dies, or on `stop`."""
        batch: list[tuple[_Job[Context], Rows]] = []
        try:
            while batch := self._take():
                start = time.perf_counter()
                waits = [start - job.submitted for job, _ in batch if not job.results]
                self._compute(batch)
                self._report(BatchReport(sum(len(rows) for _, rows in batch), time.perf_counter() - start, waits))
        except Exception:
            log.exception("the model's worker has died")
        finally:
            self.stop()
            for job in [*self._jobs, *(job for job, _ in batch)]:
                _settle(job, _dead())

    def stop(self) -> None:
        with self._changed:
            self.is_alive = False
            self._changed.notify()

    def _take(self) -> list[tuple[_Job[Context], Rows]]:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or not self.is_alive)
            batch, room = [], self._batch_size * self.is_alive
            for left in range(len(self._jobs), 0, -1):
                if not room:
                    break
                job = self._jobs.popleft()
                count = min(job.waiting, max(1, room // left))
                batch.append((job, job.rows[job.taken : job.taken + count]))
                job.taken += count
                room -= count
                if job.waiting:
                    self._jobs.append(job)
            return batch

    def _compute(self, batch: list[tuple[_Job[Context], Rows]]) -> None:
        try:
            results = self._run([(rows, job.context) for job, rows in batch])
        except Exception as error:
            if not self._is_healthy():
                raise
            if len(batch) == 1:
                _settle(batch[0][0], error)
                return
            for piece in batch:  # Alone, each fails only its own caller.
                self._compute([piece])
            return
        for (job, _), result in zip(batch, results, strict=True):
            job.results.append(result)
            if sum(map(len, job.results)) == len(job.rows):
                _settle(job, np.concatenate(job.results))


def _settle(job: _Job[Any], outcome: Rows | Exception) -> None:
    def deliver() -> None:
        if job.future.done():
            return
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)

    with suppress(RuntimeError):  # The loop has closed, and nobody waits.
        job.future.get_loop().call_soon_threadsafe(deliver)


def _dead() -> RefusalError:
    return RefusalError(503, "the model's worker has stopped, and this replica needs a restart; retry on another")
