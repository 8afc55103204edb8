"""Bounds on work in progress. Used from the event loop alone, so they need no lock."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import OverloadedError


@dataclass
class Budget:
    capacity: int
    when_full: str
    used: int = 0

    @contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """A function that takes from the budget or refuses. All that it took is returned at the end."""
        held = 0

        def take(amount: int) -> None:
            nonlocal held
            # The last tenth is kept for small requests, so that large ones cannot shut them out.
            is_small = held + amount <= self.capacity // 1000
            if self.used + amount > self.capacity * (1 if is_small else 0.9):
                raise OverloadedError(self.when_full)
            held += amount
            self.used += amount

        try:
            yield take
        finally:
            self.used -= held
