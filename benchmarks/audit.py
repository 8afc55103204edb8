"""How soon the audit labels show a broken error bound, and how often they cry wolf, by simulation."""

import numpy as np
from harness import show

from calibserve.service.audit.evidence import alarms

BOUND = 0.05


def ringing(random, *stretches):
    """The alarm after each accepted label, through stretches of (labels, true error)."""
    rates = np.concatenate([np.full(labels, error) for labels, error in stretches])
    return alarms(random.random(len(rates)) < rates, np.full(len(rates), BOUND), head_start=True)


def detection(random, runs=4000):
    for sound, error, horizon in ((0, 0.15, 600), (2000, 0.15, 1000), (2000, 0.3, 400), (2000, 0.08, 5000)):
        after = np.array([ringing(random, (sound, 0.04), (horizon, error))[sound:] for _ in range(runs)])
        delays = np.where(after.any(1), after.argmax(1) + 1, np.inf)
        yield {
            "labels at 4% error first": sound,
            "then error %": 100 * error,
            "shown within 150 labels, %": 100 * np.mean(delays <= 150),
            "median labels": np.median(delays),
            "labels for 95% of runs": np.quantile(delays, 0.95, method="higher"),
        }


def false_alarms(random, runs=2000):
    for error in (0.05, 0.04):
        rang = [ringing(random, (100_000, error)).any() for _ in range(runs)]
        yield {"true error %": 100 * error, "runs with a false alarm, %": 100 * np.mean(rang)}


if __name__ == "__main__":
    random = np.random.default_rng(0)
    show(f"Accepted labels until a bound of {BOUND:.0%} shows as broken, in 4,000 runs", list(detection(random)))
    show("Watching a sound service for 100,000 accepted labels, in 2,000 runs", list(false_alarms(random)))
