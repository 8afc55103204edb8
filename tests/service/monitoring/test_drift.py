from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calibserve.calibrators import Policy, run_trial
from calibserve.service.calibration.versions import NO_VERSION, Version
from calibserve.service.monitoring.drift import WINDOW_SECONDS, Drift, DriftMonitor
from support.traffic import CLASSES, in_format_1, simulate

CALM = Drift(foreign=False, shifted=False, images=400)


def fitted(data, number=1):
    return Version(number, run_trial(data, "ts").calibration)


@pytest.fixture(scope="module")
def version():
    return fitted(simulate(3000, 0))


def ordinary(rows, seed=1, **options):
    return simulate(rows, seed, **options).logits.numpy()


def garbage(rows, seed=2):
    return np.random.default_rng(seed).normal(size=(rows, 1, CLASSES)).repeat(2, 1).astype(np.float32) / 2


def send(monitor, version, logits, **policy):
    """Answer the rows in requests of 50, and return the status."""
    for batch in np.array_split(logits, range(50, len(logits), 50)):
        monitor.observe(
            version, policy.get("approach", 3), batch, version.calibration.apply(batch, None, Policy(**policy))
        )
    return monitor.status(version)


@pytest.mark.parametrize("ood_percentile", [0.5, 0.999])
def test_a_tenth_of_garbage_is_foreign_and_the_alarm_clears(version, ood_percentile):
    monitor, clean, mixed = DriftMonitor(), ordinary(400), ordinary(400, seed=3)
    mixed[::10] = garbage(40)
    assert send(monitor, version, clean, ood_percentile=ood_percentile) == CALM
    assert send(monitor, version, mixed, ood_percentile=ood_percentile) == Drift(True, False, 400)
    assert send(monitor, version, clean, ood_percentile=ood_percentile) == CALM  # Images seen before clear it too.


@pytest.mark.parametrize("change", [{"classes": 5}, {"clarity": 1.6}], ids=["five classes", "easier images"])
def test_familiar_images_in_another_mix_are_shifted(version, change):
    assert send(DriftMonitor(), version, ordinary(400, **change)) == Drift(False, True, 400)


def test_clean_traffic_raises_no_alarm_even_when_the_reference_is_small():
    for seed in range(8):
        small, monitor = fitted(simulate(200, 100 + seed)), DriftMonitor()
        assert {send(monitor, small, batch) for batch in np.split(ordinary(2000, seed), 5)} == {CALM}


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_a_retried_image_counts_once_under_any_approach(version, noise):
    monitor, random = DriftMonitor(), np.random.default_rng(0)
    for approach in (1, 2, 3):
        retries = garbage(1) + noise * random.normal(size=(60, 2, CLASSES)).astype(np.float32)
        assert send(monitor, version, retries, approach=approach) == Drift(False, False, 1)
    assert send(monitor, version, ordinary(200)) == Drift(False, False, 201)


def test_an_alarm_ends_some_time_after_traffic_stops(version):
    now = [0.0]
    monitor = DriftMonitor(clock=lambda: now[0])
    assert send(monitor, version, garbage(100)).foreign
    now[0] += WINDOW_SECONDS + 1
    assert monitor.status(version) == Drift(False, False, 0)


def test_a_new_version_starts_afresh_and_the_gate_still_sees_all_traffic(version):
    monitor, refitted = DriftMonitor(), fitted(simulate(1000, 5, network=1), number=2)
    assert send(monitor, version, ordinary(400, network=1)).foreign
    assert monitor.status(refitted) == Drift(False, False, 0)
    assert send(monitor, refitted, ordinary(400, seed=6, network=1)) == CALM
    assert send(monitor, NO_VERSION, garbage(100)) == Drift(False, False, 100)
    assert monitor.status(refitted) == CALM  # Answers that were asked for uncalibrated do not disturb it.
    assert monitor.recent().mean_logits.shape == (900, CLASSES)


def test_a_version_of_format_1_is_watched_by_its_entropy(version):
    monitor, old = DriftMonitor(), in_format_1(version)
    assert send(monitor, old, ordinary(400)) == CALM
    assert send(monitor, old, garbage(400)) == Drift(True, False, 400)
    assert send(monitor, old, ordinary(400, clarity=1.6)) == Drift(False, True, 400)


def test_memory_is_bounded_and_the_class_count_may_change():
    monitor = DriftMonitor()
    assert (monitor.status(NO_VERSION).images, len(monitor.recent().mean_logits)) == (0, 0)
    send(monitor, NO_VERSION, ordinary(100))
    assert send(monitor, NO_VERSION, np.random.default_rng(0).random((40, 1, 2**18), np.float32)).images == 32
    assert monitor.recent().mean_logits.nbytes == 2**25


def test_threads_may_share_a_monitor(version):
    monitor = DriftMonitor()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda logits: send(monitor, version, logits), np.split(ordinary(1200), 12)))
    assert (monitor.status(version), len(monitor.recent().mean_logits)) == (CALM, 1200)
