import json

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from calibserve.calibrators import DataError, ValidationSet
from calibserve.calibrators.novelty import Novelty, fit_novelty

EARLY, LAST = 24, 40


def outputs(rows, classes=10, seed=0, passes=2, last=LAST):
    """What a network might give: positive early features with a few shared causes, and last ones that gather by class.

    The network is the same for every seed.
    """
    network, random = np.random.default_rng(classes), np.random.default_rng(seed + 10_000)
    mixing, centres = network.normal(size=(4, EARLY)), network.normal(size=(classes, last))
    labels = random.integers(classes, size=rows)
    early = np.exp(0.4 * random.normal(size=(rows, 4)) @ mixing + 0.1 * random.normal(size=(rows, EARLY)))
    pooled = centres[labels] + 0.7 * random.normal(size=(rows, last))
    logits = (pooled @ centres.T)[:, None] * 5 / last + 0.1 * random.normal(size=(rows, passes, classes))
    return ValidationSet.of(logits, labels, features=np.hstack([early, pooled]), early_features=EARLY)


def percentiles(novelty, data):
    return novelty.percentile(data.logits.numpy(), data.features.numpy())


def flagged(percentile):
    return np.mean(percentile > 0.95)


@pytest.fixture(scope="module")
def novelty():
    return fit_novelty(outputs(1500)).novelty


@pytest.mark.parametrize(("rows", "classes"), [(200, 2), (200, 10), (200, 300), (1500, 10)])
def test_new_rows_get_even_percentiles(rows, classes):
    """One fit on 200 rows flags 5 ± 2% by chance alone, so the share is averaged over fits."""
    fresh = outputs(1000, classes, seed=99)
    fits = [fit_novelty(outputs(rows, classes, seed)) for seed in range(8000 // rows)]
    for features in (fresh.features.numpy(), None):
        found = np.concatenate([fit.novelty.percentile(fresh.logits.numpy(), features) for fit in fits])
        assert flagged(found) == pytest.approx(0.05, abs=0.02)
        assert found.mean() == pytest.approx(0.5, abs=0.05)
    assert flagged(fits[0].by_features) == flagged(fits[0].by_logits) == pytest.approx(0.05, abs=0.006)


@pytest.mark.parametrize("columns", [slice(EARLY), slice(EARLY, None)], ids=["early", "last"])
def test_odd_activations_are_flagged_however_sure_the_network_is(novelty, columns):
    fresh = outputs(200, seed=1)
    features = fresh.features.numpy().copy()
    features[:, columns] = np.random.default_rng(0).uniform(0, 3, features[:, columns].shape)
    assert flagged(novelty.percentile(fresh.logits.numpy(), features)) > 0.95


def test_two_logits_far_beyond_the_usual_are_flagged():
    novelty = fit_novelty(outputs(500, classes=2)).novelty
    assert flagged(novelty.percentile(np.array([[[0, 200]], [[200, 0]]]))) == 1


@pytest.mark.parametrize("noise", [0, 1e-4], ids=["copies", "near copies"])
def test_repeated_rows_leave_the_percentiles_right(noise):
    data = outputs(600).take(torch.arange(2400) % 600)
    data.features.mul_(1 + noise * torch.randn(data.features.shape, generator=torch.Generator().manual_seed(0)))
    fit = fit_novelty(data)
    assert flagged(percentiles(fit.novelty, outputs(2000, seed=1))) == pytest.approx(0.05, abs=0.025)
    assert fit.novelty.reference_rows == (2400 if noise else 600)


def test_one_row_repeated_many_times_counts_once():
    data = outputs(300)
    fit, repeated = fit_novelty(data), fit_novelty(data.take(torch.arange(2000).clamp(max=299)))
    assert repeated.novelty == fit.novelty
    assert np.array_equal(repeated.by_features, fit.by_features[np.arange(2000).clip(max=299)])


def test_log_probabilities_and_rounded_features_get_the_same_percentiles(novelty):
    fresh = outputs(300, seed=1)
    logits, features = fresh.logits.numpy(), fresh.features.numpy()
    assert novelty.percentile(fresh.logits.log_softmax(-1).numpy()) == pytest.approx(
        novelty.percentile(logits), abs=2e-3
    )
    rounded = fresh.features.bfloat16().float().numpy()
    assert novelty.percentile(logits, rounded) == pytest.approx(novelty.percentile(logits, features), abs=0.02)


def test_a_percentile_does_not_depend_on_the_batch_or_on_who_computes_the_entropy(novelty):
    fresh = outputs(600, seed=1)
    whole = percentiles(novelty, fresh)
    assert percentiles(novelty, fresh.take(torch.tensor([599]))) == pytest.approx(whole[-1:], abs=1e-3)
    entropy = torch.special.entr(fresh.logits.softmax(-1).mean(1)).sum(-1).numpy()
    assert novelty.percentile(fresh.logits.numpy(), fresh.features.numpy(), entropy) == pytest.approx(whole, abs=1e-3)


def test_a_fit_on_logits_alone_keeps_the_previous_feature_detector(novelty):
    other, fresh = outputs(400, seed=2), outputs(50, seed=1)
    bare = ValidationSet(other.logits, other.labels)
    kept, alone = fit_novelty(bare, novelty), fit_novelty(bare)
    assert (kept.novelty.kind, kept.novelty.reference_rows, kept.by_features) == ("features", 1500, None)
    assert np.array_equal(percentiles(kept.novelty, fresh), percentiles(novelty, fresh))
    assert (alone.novelty.kind, alone.novelty.reference_rows, alone.novelty.feature_width) == ("logits", 400, None)
    assert np.array_equal(percentiles(alone.novelty, fresh), kept.novelty.percentile(fresh.logits.numpy()))
    three = outputs(300, classes=3)
    assert fit_novelty(ValidationSet(three.logits, three.labels), novelty).novelty.kind == "logits"


def test_features_of_another_width_are_refused_and_overflowed_ones_are_flagged(novelty):
    logits = outputs(2).logits.numpy()
    with pytest.raises(DataError, match=f"needs {EARLY + LAST} features"):
        novelty.percentile(logits, np.ones((2, EARLY + LAST + 1)))
    broken = np.ones((2, EARLY + LAST)) * [[np.inf], [np.nan]]
    assert novelty.percentile(logits, broken).tolist() == [1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(25))
def test_any_data_give_percentiles_that_survive_saving(seed):
    random = np.random.default_rng(seed)
    rows, classes, width = random.choice([1, 2, 3, 7, 60]), random.choice([2, 3, 90]), random.choice([1, 2, 30])
    logits, features = (
        random.normal(size=shape) * random.choice([0, 1e-20, 1, 1e4]) + random.choice([0, 5])
        for shape in ((rows, random.choice([1, 3]), classes), (rows, width))
    )
    early = int(random.integers(width + 1))
    tensors = torch.tensor(logits).float(), torch.zeros(rows, dtype=torch.long)
    fit = fit_novelty(ValidationSet(*tensors, features=torch.tensor(features).float(), early_features=early))
    loaded = Novelty.model_validate_json(fit.novelty.model_dump_json())
    assert np.array_equal(loaded.percentile(logits, features), fit.novelty.percentile(logits, features))
    assert all(((each >= 0) & (each <= 1)).all() and len(each) == rows for each in (fit.by_logits, fit.by_features))


def test_a_saved_detector_with_any_array_swapped_for_another_is_refused(novelty):
    saved = novelty.model_dump_json()
    detector = json.loads(saved)["on_features"]
    early = detector["scorer"]["early"]
    arrays = [detector["reference"], detector["surprises"][1]["quantiles"], early["spread"]]
    arrays += [early["distance"][name] for name in ("centre", "basis", "weights", "points")]
    wrong = detector["scorer"]["last"]["distance"]["basis"]
    for array in arrays:
        with pytest.raises(ValidationError):
            Novelty.model_validate_json(saved.replace(array, wrong))


def test_a_detector_for_wide_layers_and_many_classes_stays_small():
    assert len(fit_novelty(outputs(1500, classes=1200, passes=1, last=2048)).novelty.model_dump_json()) < 2.3e6
