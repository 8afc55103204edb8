import asyncio
import threading
from contextlib import asynccontextmanager

import numpy as np
import pytest

from calibserve.service.errors import OverloadedError
from calibserve.service.inference.admission import Budget
from calibserve.service.inference.batcher import Batcher


@asynccontextmanager
async def queued(*requests, max_backlog=100):
    """Tasks for requests that all arrive before the worker, which doubles rows and fails on negative ones, starts."""
    batches = []

    def run(batch):
        batches.append(np.concatenate([rows for rows, _ in batch]).tolist())
        if min(batches[-1]) < 0:
            raise ValueError("negative")
        return [2 * rows for rows, _ in batch]

    batcher = Batcher(run, batch_size=4, max_backlog=max_backlog, is_healthy=lambda: True, report=lambda _: None)
    tasks = [asyncio.create_task(batcher.submit(np.array(rows), None)) for rows in requests]
    await asyncio.sleep(0)

    async def finish():
        threading.Thread(target=batcher.work, daemon=True).start()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 10), batches

    yield tasks, finish
    batcher.stop()


def outcome(*requests, cancel=(), **options):
    async def scenario():
        async with queued(*requests, **options) as (tasks, finish):
            for index in cancel:
                tasks[index].cancel()
            await asyncio.sleep(0)
            return await finish()

    return asyncio.run(scenario())


def test_small_requests_ride_with_a_large_ones_first_batch():
    results, batches = outcome(range(10), [100], [200])
    assert {100, 200} <= set(batches[0])
    assert [each.tolist() for each in results] == [list(range(0, 20, 2)), [200], [400]]


@pytest.mark.parametrize("seed", range(5))
def test_every_row_is_computed_once_and_returns_to_its_caller(seed):
    requests = np.split(np.arange(90), np.unique(np.random.default_rng(seed).integers(1, 90, 12)))
    results, batches = outcome(*requests)
    assert all(np.array_equal(result, 2 * rows) for result, rows in zip(results, requests, strict=True))
    assert sorted(np.concatenate(batches)) == list(range(90))
    assert max(map(len, batches)) == 4


def test_a_bad_item_fails_only_its_own_caller():
    (good, bad, other), _ = outcome([1], [-1], [2])
    assert (good, other, type(bad)) == (2, 4, ValueError)


def test_an_abandoned_request_is_never_computed():
    assert outcome([1], [2], [3], cancel=[1])[1] == [[1, 3]]


def test_a_full_queue_turns_away_large_requests_before_small_ones():
    (_, large, small), _ = outcome(range(50), range(50), [7], max_backlog=10)
    assert (type(large), small) == (OverloadedError, 14)


def test_a_budget_keeps_room_for_small_accounts_and_gets_everything_back():
    budget = Budget(10_000, "full")
    with budget.account() as first, budget.account() as second:
        first(9000)
        with pytest.raises(OverloadedError):
            second(100)
        second(10)
    assert budget.used == 0
