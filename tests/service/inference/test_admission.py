from contextlib import ExitStack
from random import Random

import pytest

from calibserve.service.errors import OverloadedError
from calibserve.service.inference.admission import Admission, Work


@pytest.fixture
def tickets():
    with ExitStack() as stack:
        yield lambda admission: stack.enter_context(admission.ticket())


def enqueued(admission, ticket, seconds):
    admission.enqueue(ticket, [Work("model", seconds)])
    return ticket


def test_work_is_refused_once_it_could_not_be_done_in_time_but_small_work_still_passes(tickets):
    admission = Admission(10, 1000)
    large = [enqueued(admission, tickets(admission), 3) for _ in range(3)]
    with pytest.raises(OverloadedError, match="12.0 seconds"):
        enqueued(admission, tickets(admission), 3)
    small = enqueued(admission, tickets(admission), 0.01)
    assert [each.place for each in (small, *large)] == [0, 1, 2, 3]


def test_work_that_can_never_be_done_in_time_is_taken_only_while_the_service_is_nearly_idle(tickets):
    admission = Admission(10, 1000)
    enqueued(admission, tickets(admission), 0.5)
    enqueued(admission, tickets(admission), 60)
    with pytest.raises(OverloadedError):
        enqueued(admission, tickets(admission), 60)


@pytest.mark.parametrize("seed", range(5))
def test_under_any_overload_whatever_is_taken_is_done_in_about_the_limit(seed, monkeypatch):
    random, now, admission = Random(seed), 0.0, Admission(2, 1000)
    monkeypatch.setattr("time.monotonic", lambda: now)
    waiting, taken = {}, {0.01: [], 0.2: [], 1.2: []}
    for _ in range(3000):
        for size in random.choices([*taken, None], [30, 2, 1, 10], k=2):
            context = admission.ticket()
            ticket = context.__enter__()
            try:
                waiting[size and enqueued(admission, ticket, size)] = context, now, size
            except OverloadedError:
                context.__exit__(None, None, None)
        waiting.pop(None, None)
        now += 0.01
        if first := min(waiting, key=lambda ticket: ticket.place, default=None):
            admission.finish(first, [Work("model", 0.01)])
            if not first.work:
                _, start, size = waiting.pop(first)
                taken[size].append(now - start)
    assert len(taken[0.01]) > 1000
    assert taken[1.2]
    assert max(max(each, default=0) for each in taken.values()) <= 2 * 1.2 + 0.02


def test_the_pace_follows_what_work_really_takes(tickets, monkeypatch):
    admission, now = Admission(10, 1000), 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    admission.learn([Work("model", 1)], taken=4)
    enqueued(admission, tickets(admission), 2)
    with pytest.raises(OverloadedError):
        enqueued(admission, tickets(admission), 2)
    now += 60
    admission.learn([Work("model", 0.01)], taken=0.005)
    assert (admission.expected("model", 2), admission.expected("other", 2)) == pytest.approx((1, 2))
    enqueued(admission, tickets(admission), 2)


def test_bytes_leave_room_for_small_requests_and_are_all_given_back():
    admission = Admission(10, 10_000)
    for first_holds in (8000, 50_000):
        with admission.ticket() as first, admission.ticket() as second:
            admission.hold(first, first_holds)
            with pytest.raises(OverloadedError):
                admission.hold(second, 1500)
            admission.hold(second, 10)
    with admission.ticket() as first, admission.ticket() as second:
        admission.hold(first, 4500)
        admission.hold(second, 4500)
        assert first.held_bytes == second.held_bytes == 4500
