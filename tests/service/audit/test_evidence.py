import numpy as np
import pytest

from calibserve.service.audit.evidence import alarms, is_biased, share_interval, watch_rate


def rings(random, rate, labels):
    return alarms(random.random(labels) < rate, np.full(labels, 0.05), head_start=True).any()


def test_an_error_of_15_percent_shows_within_150_labels():
    random = np.random.default_rng(0)
    assert np.mean([rings(random, 0.15, 150) for _ in range(4000)]) >= 0.95


def test_an_error_at_the_bound_seldom_rings_in_100_000_labels():
    """Most false alarms come from the head start. Many short runs measure those, and a few long ones the rest."""
    random = np.random.default_rng(0)
    assert np.mean([rings(random, 0.05, 600) for _ in range(2000)]) < 0.042
    late = [alarms(random.random(100_000) < 0.05, np.full(100_000, 0.05), head_start=False).any() for _ in range(20)]
    assert not any(late)


@pytest.mark.parametrize("seed", range(5))
def test_a_late_change_is_found_and_dated_and_the_alarm_clears_when_the_rate_recovers(seed):
    failed = np.random.default_rng(seed).random(6000) < np.repeat([0.04, 0.2, 0.04], [3000, 1000, 2000])
    sound, broken, recovered = (watch_rate(failed[:end], np.full(end, 0.05), True) for end in (3000, 4000, 6000))
    assert (sound.is_broken, broken.is_broken, recovered.is_broken) == (False, True, False)
    assert (broken.changed_at, recovered.changed_at) == pytest.approx((3000, 4000), abs=150)


def test_a_small_excess_shows_in_the_end_and_each_label_is_held_to_its_own_bound():
    failed = np.random.default_rng(0).random(5000) < 0.08
    assert watch_rate(failed, np.full(5000, 0.05), False).is_broken
    assert not watch_rate(failed, np.full(5000, 0.1), False).is_broken


def test_a_random_part_is_not_biased_and_a_chosen_one_is():
    random = np.random.default_rng(0)
    groups = random.random((8, 1000)) < np.linspace(0.05, 0.9, 8)[:, None]
    assert not any(is_biased(random.random(1000) < share, groups) for share in np.linspace(0.01, 1, 200))
    assert is_biased(groups[3] & (random.random(1000) < 0.1), groups)


def test_a_shares_interval():
    assert share_interval(0, 10) == pytest.approx((0, 0.3085), abs=1e-4)
    assert share_interval(5, 10) == pytest.approx((0.1871, 0.8129), abs=1e-4)
