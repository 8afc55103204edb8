import numpy as np
import pytest

from calibserve.calibrators.copies import count_distinct


def rows(count, classes, seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, classes)) + 8 * np.eye(classes)[random.integers(classes, size=count)]


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("count", [1, 2, 300, 3000])
def test_distinct_rows_all_count(count, classes):
    assert count_distinct(rows(count, classes)) == count


@pytest.mark.parametrize(("classes", "noise"), [(2, 0), (2, 1e-4), (10, 0.05), (100, 0.1)])
def test_copies_and_near_copies_count_once(classes, noise):
    copies = np.tile(rows(10, classes), (100, 1))
    count = count_distinct(copies + noise * np.random.default_rng(1).normal(size=copies.shape))
    assert count == 10 or (
        classes == 2 and count < 10
    )  # On a line, so few rows may also pass for copies of each other.


def test_one_image_counts_once_whatever_is_added_to_its_logits():
    random = np.random.default_rng(1)
    assert count_distinct(rows(1, 10) + random.normal(size=(300, 1)) + 1e-3 * random.normal(size=(300, 10))) == 1
    assert count_distinct(np.zeros((300, 10))) == 1


def test_a_large_file_is_counted_from_a_sample():
    assert count_distinct(np.tile(rows(150, 10), (400, 1))) == pytest.approx(150, rel=0.1)


def test_a_few_heavily_repeated_rows_outweigh_many_others():
    assert count_distinct(np.vstack([rows(500, 10), np.tile(rows(5, 10, seed=1), (100, 1))])) < 25


def test_the_tight_classes_of_a_confident_network_are_not_copies(test_data):
    logits = np.load(test_data / "logits/cifar10-vgg19.npz")["logits"]
    assert [count_distinct(logits[:count]) for count in (200, 400, 1000)] == [200, 400, 1000]
