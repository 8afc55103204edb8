"""The statistics alone, on populations whose true error rate at each threshold is known."""

import math

import numpy as np
import pytest

from calibserve.calibrators.certification import RISK, Tally, loosest_certified, most_flagged, set_threshold

DRAWS = 600
# A rate of exactly RISK would exceed this in about one run of 1,000.
ALLOWED = RISK + 3.1 * math.sqrt(RISK * (1 - RISK) / DRAWS)
LEVELS = np.arange(1, 41) / 40

# The chance of an error at each of 40 equally likely levels of doubt. Rows at one level tie.
POPULATIONS = {
    "rising": 0.3 * LEVELS**2,
    "always just too high": np.full(40, 0.0505),
    "worst where it is surest": np.where(LEVELS < 0.2, 0.15, 0.04),
    "a step": np.where(LEVELS < 0.5, 0.0, 0.3),
}


def tally(errors, rows, random):
    counts = random.multinomial(rows, np.full(40, 1 / 40))
    return Tally(counts.cumsum(), random.binomial(counts, errors).cumsum(), rows)


@pytest.mark.parametrize("rows", [40, 150, 1000, 10_000])
@pytest.mark.parametrize("name", POPULATIONS)
def test_a_certified_threshold_is_too_loose_in_at_most_one_draw_in_twenty(name, rows):
    errors, random = POPULATIONS[name], np.random.default_rng(rows)
    true_rates = errors.cumsum() / np.arange(1, 41)
    found = [loosest_certified(tally(errors, rows, random), 0.05) for _ in range(DRAWS)]
    assert np.mean([index is not None and true_rates[index] > 0.05 for index in found]) <= ALLOWED


def test_many_rows_certify_nearly_all_that_is_truly_safe():
    errors = POPULATIONS["rising"]
    safe = np.count_nonzero(errors.cumsum() / np.arange(1, 41) <= 0.05)
    assert safe - 3 <= loosest_certified(tally(errors, 10_000, np.random.default_rng(0)), 0.05) + 1 <= safe


def test_the_bound_survives_hidden_flags_that_remove_only_right_answers():
    errors, random = POPULATIONS["rising"], np.random.default_rng(0)
    worst_rates = errors.cumsum() / 40 / np.maximum(LEVELS - 0.1, 1e-9)

    def broken(hidden_flags):
        found = [loosest_certified(tally(errors, 10_000, random), 0.05, hidden_flags) for _ in range(DRAWS)]
        assert min(found) >= 16
        return np.mean(worst_rates[found] > 0.05)

    assert broken(0.1) <= ALLOWED < broken(0)


@pytest.mark.parametrize(("max_error", "rows"), [(0.05, 59), (0.01, 299)])
def test_rows_with_no_error_certify_as_soon_as_an_exact_test_can(max_error, rows):
    def certified(count):
        return loosest_certified(Tally(np.array([count]), np.array([0]), count), max_error)

    assert (certified(rows - 1), certified(rows)) == (None, 0)


@pytest.mark.parametrize("rows", [30, 2000])
def test_the_share_that_a_detector_flags_is_rarely_above_its_bound(rows):
    references = np.sort(np.random.default_rng(0).random((1000, rows)))
    flagged = 1 - references[:, math.floor(0.95 * rows)]
    assert np.mean(flagged > most_flagged(0.95, rows)) < 0.015
    assert most_flagged(0.95, rows) < 0.05 + 1.5 / math.sqrt(rows)


@pytest.mark.parametrize("levels", [3, 10**6])
@pytest.mark.parametrize(("rows", "coverage"), [(5, 0.9), (9, 0.9), (19, 0.9), (50, 0.8), (300, 0.99)])
def test_a_new_row_reaches_the_set_threshold_often_enough(rows, coverage, levels):
    """Each of n + 1 rows takes its turn as the new one, which gives the probability exactly."""
    scores = np.sort(np.random.default_rng(0).integers(levels, size=rows + 1))
    covered = np.mean([scores[new] >= set_threshold(np.delete(scores, new), coverage) for new in range(rows + 1)])
    assert covered >= coverage
    assert levels == 3 or covered <= coverage + 1 / (rows + 1)
