"""How many cores torch uses in each thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


def side_by_side(job: Callable[[int], None], starts: range) -> None:
    """Give each core whole chunks, where torch would share every small operation between them.

    Once a second thread of the process uses torch, as in a server, OpenMP sleeps between operations, and two cores
    that share them are slower than one.
    """
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=use_cores, initargs=(1,)) as pool:
            list(pool.map(job, starts))
    finally:
        torch.set_num_threads(threads)  # Threads started later take the count that was set last, by any thread.


def use_cores(count: int) -> None:
    """Set how many cores torch uses for the calling thread's operations."""
    torch.get_num_threads()  # A thread's first use of torch would otherwise reset its count.
    torch.set_num_threads(count)
