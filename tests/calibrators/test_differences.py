import numpy as np
import pytest

from calibserve.calibrators import ValidationSet
from calibserve.calibrators.differences import CLASS_MIX, differences, share_difference
from calibserve.calibrators.profile import Profile
from support.traffic import simulate


def test_a_profile_is_saved_whole_and_ignores_the_order_of_rows():
    data = simulate(500, 0)
    profile = Profile.of(data)
    assert Profile.model_validate_json(profile.model_dump_json()) == profile
    assert Profile.of(data.take(data.labels.argsort())) == profile
    assert profile.accuracy == pytest.approx((data.logits.mean(1).argmax(1) == data.labels).float().mean())


def test_log_probabilities_resemble_the_logits_that_they_came_from():
    data = simulate(500, 0)
    logarithms = Profile.of(ValidationSet.of(data.logits.log_softmax(-1), data.labels))
    assert max(each.size for each in differences(logarithms, Profile.of(data), 0.01).values()) < 0.01


@pytest.mark.parametrize(("classes", "rows", "reference_rows"), [(2, 200, 200), (10, 200, 2000), (300, 100, 400)])
def test_samples_of_the_same_images_differ_about_as_seldom_as_asked(classes, rows, reference_rows):
    random = np.random.default_rng(0)
    offsets = random.normal(size=classes) / 4

    def sample(count):
        return Profile.of_means(random.normal(size=(count, classes)) + offsets, distinct_rows=count)

    found = (differences(sample(rows), sample(reference_rows), 0.05) for _ in range(200))
    real = [[each.is_real for each in comparison.values()] for comparison in found]
    assert 0 < np.mean(real, 0).max() < 0.1


def test_a_small_difference_is_real_in_large_samples_but_does_not_matter():
    difference = share_difference("accuracy", 0.72, 0.7, 10**6, 10**6, 0.001)
    assert (difference.is_real, difference.matters) == (True, False)
    assert share_difference("accuracy", 0.99, 0.94, 1000, 1000, 0.001).matters


def test_profiles_of_one_class_can_be_compared():
    one, other = (Profile(distinct_rows=300, class_counts=counts) for counts in ([300, 0], [0, 300]))
    assert [differences(one, each, 0.01)[CLASS_MIX].matters for each in (one, other)] == [False, True]
