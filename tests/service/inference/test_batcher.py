import asyncio
import threading

import numpy as np
import pytest

from calibserve.service.inference.admission import Admission, Work
from calibserve.service.inference.batcher import Batcher


def outcome(*requests, cancel=(), workers=1, factors=None):
    """Results and batches, for requests that all arrive before the workers start. A negative item fails its batch."""
    admission, batches = Admission(100, 1000), []
    batcher = Batcher(admission)

    def multiply(items, factor):
        batches.append(items)
        if min(items) < 0:
            raise ValueError("negative")
        return [factor * item for item in items]

    async def request(items, factor):
        work = [Work("model", 0.006)] * len(items)  # So that four fill the first batch.
        with admission.ticket() as ticket:
            admission.enqueue(ticket, work)
            return await batcher.submit(ticket, work, multiply, items, factor)

    async def scenario():
        tasks = [asyncio.create_task(request(*each)) for each in zip(requests, factors or [2] * 99, strict=False)]
        await asyncio.sleep(0)
        for index in cancel:
            tasks[index].cancel()
        await asyncio.sleep(0)
        for _ in range(workers):
            threading.Thread(target=batcher.work, daemon=True).start()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 10)

    results = asyncio.run(scenario())
    batcher.stop()
    return results, batches


def test_small_requests_go_before_a_large_one_and_share_its_first_batch():
    results, batches = outcome(range(10), [100], [200])
    assert batches[0] == [100, 200, 0, 1]
    assert results == [list(range(0, 20, 2)), [200], [400]]


@pytest.mark.parametrize("seed", range(6))
def test_every_item_is_computed_once_and_returns_to_its_caller(seed):
    cuts = np.unique(np.random.default_rng(seed).integers(1, 90, 12))
    requests = [each.tolist() for each in np.split(np.arange(90), cuts)]
    results, batches = outcome(*requests, workers=1 + seed % 3)
    assert results == [[2 * item for item in items] for items in requests]
    assert sorted(np.concatenate(batches)) == list(range(90))


def test_requests_with_other_options_get_batches_of_their_own():
    assert outcome([1], [2], [3], factors=[2, 2, 10]) == ([[2], [4], [30]], [[1, 2], [3]])


def test_a_bad_item_fails_only_its_own_caller():
    (good, bad, other), _ = outcome([1], [-1], [2])
    assert (good, other, type(bad)) == ([2], [4], ValueError)


def test_an_abandoned_request_is_never_computed():
    assert outcome([1], [2], [3], cancel=[1])[1] == [[1, 3]]
