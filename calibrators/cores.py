"""Control how many cores torch uses in each thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


def side_by_side(job: Callable[[int], None], starts: range) -> None:
    """Run `job` for each start, with one job on each core at a time.

    Left alone, torch would split every small operation between the cores. Once a second thread of the process uses
    torch, as in a server, OpenMP's workers sleep between operations, and two cores are then slower than one.
    """
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=use_cores, initargs=(1,)) as pool:
            list(pool.map(job, starts))
    finally:
        torch.set_num_threads(threads)  # New threads inherit the count that any thread set last, so restore it.


def use_cores(count: int) -> None:
    """Set how many cores torch uses for the calling thread's operations."""
    torch.get_num_threads()  # A thread's first use of torch would otherwise reset its count.
    torch.set_num_threads(count)
