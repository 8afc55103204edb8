from dataclasses import replace

import numpy as np
import pytest
import torch

from calibserve.calibrators import DataError, ValidationSet, read_validation
from calibserve.calibrators.files.validation import read_unlabelled_set, write_collected
from support.data import CLASSES, synthetic

LOGITS, LABELS = synthetic(60, 4)
BARE = ValidationSet.of(LOGITS, LABELS)
COLLECTED = replace(
    ValidationSet.of(LOGITS, LABELS, CLASSES, features=np.arange(60.0)[:, None].repeat(7, 1), early_features=3),
    fingerprint="model",
    dropout_digest="dropout",
    dropout_off=torch.tensor(LOGITS[:, 0]),
    files=tuple(f"{row}.png" for row in range(60)),
)


def test_every_array_follows_its_rows_through_a_split():
    for part in COLLECTED.split(seed=1):
        rows = part.features[:, 0].long()
        assert part.files == tuple(f"{row}.png" for row in rows.tolist())
        assert np.array_equal(part.labels, LABELS[rows])
        assert np.array_equal(part.logits, LOGITS[rows])
        assert np.array_equal(part.dropout_off, LOGITS[rows, 0])


def test_a_collected_file_keeps_everything_and_the_digest_is_that_of_logits_and_labels(tmp_path):
    write_collected(tmp_path / "v.npz", COLLECTED)
    read = read_validation(tmp_path / "v.npz")
    for name, value in vars(COLLECTED).items():
        assert np.array_equal(getattr(read, name), value), name
    assert read.digest() == BARE.digest()
    other = read_unlabelled_set(tmp_path / "v.npz", BARE)
    assert torch.equal(other.features, COLLECTED.features)
    assert torch.equal(other.dropout_off, COLLECTED.dropout_off)
    with pytest.raises(DataError, match="other dropout"):
        read_unlabelled_set(tmp_path / "v.npz", replace(BARE, dropout_digest="other"))


def test_features_and_files_from_other_code_are_not_taken_for_ours(tmp_path):
    np.savez(tmp_path / "v.npz", logits=LOGITS, labels=LABELS, features=LOGITS, files=np.array([{}]))
    read = read_validation(tmp_path / "v.npz")
    assert (read.features, read.files) == (None, None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"features": np.ones((59, 7))}, "59 features for 60 rows"),
        ({"features": np.full((60, 7), np.nan)}, "features row 0"),
        ({"features": np.ones(60)}, "one row for each image"),
        ({"early_features": 8}, "there are 7 features"),
        ({"early_features": np.nan}, "whole number"),
        ({"dropout_off": np.ones((60, 4))}, "dropout_off has 4 classes"),
        ({"files": ["a.png"]}, "1 files for 60 rows"),
    ],
)
def test_arrays_that_do_not_belong_together_are_refused(tmp_path, change, cause):
    write_collected(tmp_path / "v.npz", COLLECTED)
    np.savez(tmp_path / "changed.npz", **{**np.load(tmp_path / "v.npz"), **change})
    with pytest.raises(DataError, match=cause):
        read_validation(tmp_path / "changed.npz")
