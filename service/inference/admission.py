"""The admission rule: a request is taken only if its bytes fit in memory and its work can be done in time.

A request that would never fit is taken while the service is nearly idle, since retrying could not help it. Requests
are served in order of arrival, except that a small one passes large ones for as long as their patience lasts.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import OverloadedError

# The service is nearly idle while it uses less than this share of a limit. The same share of the bytes is kept free
# for small requests.
_MARGIN = 0.1
# Smaller requests may delay a request by this share of the time limit, or of its own work if that is longer.
_PATIENCE = 0.2
# A timing counts for 1/e as much after this many seconds.
_MEMORY_SECONDS = 1.0


class Work(NamedTuple):
    """A first guess at a piece of work's duration. How far the guesses are off is learned for each kind."""

    kind: str
    seconds: float


@dataclass(eq=False)
class Ticket:
    """One request's claim on the service."""

    held_bytes: int = 0
    work: dict[str, float] = field(default_factory=dict)
    """The guessed seconds of each kind that are still to be done."""
    place: int = 0
    """Workers serve the lowest place first."""
    due: float | None = None
    patience: float = 0


@dataclass
class _Pace:
    """Seconds taken for each second guessed, with recent work counting most."""

    taken: float = 1
    guessed: float = 1
    updated: float = -math.inf

    def add(self, guessed: float, taken: float) -> None:
        now = time.monotonic()
        kept = math.exp((self.updated - now) / _MEMORY_SECONDS)
        self.taken, self.guessed, self.updated = kept * self.taken + taken, kept * self.guessed + guessed, now


class Admission:
    def __init__(self, max_seconds: float, max_bytes: int) -> None:
        self._max_seconds, self._max_bytes = max_seconds, max_bytes
        self._held_bytes = 0
        self._queue: list[Ticket] = []
        self._backlog: dict[str, float] = defaultdict(float)
        self._paces: dict[str, _Pace] = {}
        self._lock = threading.Lock()

    @contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """Everything that the ticket claims is given back at the end."""
        ticket = Ticket()
        try:
            yield ticket
        finally:
            self.set_held(ticket, 0)
            self.finish(ticket, [Work(*each) for each in ticket.work.copy().items()])

    def hold(self, ticket: Ticket, more_bytes: int) -> None:
        """Claim memory, or refuse. Call this and `set_held` from the event loop only."""
        others = self._held_bytes - ticket.held_bytes
        wanted = ticket.held_bytes + more_bytes
        limit = self._max_bytes * (1 if wanted <= self._max_bytes / 1000 else 1 - _MARGIN)
        if others + wanted > limit and others > self._max_bytes * _MARGIN:
            raise OverloadedError("too many large requests and answers are in progress")
        self.set_held(ticket, wanted)

    def set_held(self, ticket: Ticket, held_bytes: int) -> None:
        # A request that was taken only because the service was idle must still leave room for small ones.
        counted = min(held_bytes, int(self._max_bytes * (1 - 2 * _MARGIN)))
        self._held_bytes += counted - ticket.held_bytes
        ticket.held_bytes = counted

    def enqueue(self, ticket: Ticket, work: Iterable[Work]) -> None:
        """Give the ticket a place for this work, or refuse. Its earlier work, if any, must be finished."""
        totals, now = _by_kind(work), time.monotonic()
        ticket.due = ticket.due or now + self._max_seconds
        with self._lock:
            own, wait, index = self._total(totals), self._total(self._backlog), len(self._queue)
            while index and (ahead := self._queue[index - 1]).patience >= own and self._total(ahead.work) > 2 * own:
                wait -= self._total(ahead.work)
                index -= 1
            if now + wait + own > ticket.due and wait > self._max_seconds * _MARGIN:
                raise OverloadedError(f"an answer would take about {wait + own:.1f} seconds")
            ticket.place = self._queue[index - 1].place + 1 if index else 0
            ticket.work, ticket.patience = totals, _PATIENCE * max(own, self._max_seconds)
            for passed in self._queue[index:]:
                passed.place += 1
                passed.patience -= own
            self._queue.insert(index, ticket)
            for kind, seconds in totals.items():
                self._backlog[kind] += seconds

    def finish(self, ticket: Ticket, work: Iterable[Work]) -> None:
        """Take work that is done, or no longer wanted, out of the backlog."""
        with self._lock:
            if not ticket.work:
                return
            for kind, seconds in _by_kind(work).items():
                done = min(seconds, ticket.work.get(kind, 0))
                ticket.work[kind] = ticket.work.get(kind, 0) - done
                self._backlog[kind] -= done
            if sum(ticket.work.values()) < 1e-9:
                ticket.work = {}
                self._queue.remove(ticket)

    def learn(self, work: Iterable[Work], taken: float) -> None:
        """Note how long some work really took. Its kinds share the time in proportion to what was expected."""
        totals = _by_kind(work)
        with self._lock:
            scale = taken / self._total(totals)
            for kind, guessed in totals.items():
                share = scale * self.expected(kind, guessed)
                self._paces.setdefault(kind, _Pace()).add(guessed, share)

    def expected(self, kind: str, guessed: float) -> float:
        """The seconds that work is expected to take at the present pace."""
        pace = self._paces.get(kind)
        return guessed * pace.taken / pace.guessed if pace else guessed

    def _total(self, totals: Mapping[str, float]) -> float:
        return sum(self.expected(kind, guessed) for kind, guessed in totals.items())


def _by_kind(work: Iterable[Work]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for kind, seconds in work:
        totals[kind] = totals.get(kind, 0) + seconds
    return totals
