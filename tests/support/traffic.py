"""A simulated classifier, whose logits have enough structure to tell one network or kind of image from another."""

import numpy as np

from calibserve.calibrators import Calibration, ValidationSet
from calibserve.service.calibration.versions import Version

CLASSES = 20


def simulate(rows, seed, *, network=0, clarity=1.0, classes=CLASSES):
    """A network's logits [rows, 2, CLASSES], about 70% right, for images of the first `classes` classes.

    Each network confuses the classes along directions of its own. Images of less `clarity` are harder.
    """
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=rows)
    directions = np.linalg.qr(np.random.default_rng(network).normal(size=(CLASSES, 8)))[0].T
    means = 1.5 * random.normal(size=(rows, 8)) @ directions + 0.3 * random.normal(size=(rows, CLASSES))
    means[np.arange(rows), labels] += clarity * random.gamma(3, 1.1, rows)
    return ValidationSet.of(2 * means[:, None] + 0.3 * random.normal(size=(rows, 2, CLASSES)), labels)


def in_format_1(version):
    return Version(version.number, Calibration.parse(version.calibration.as_format_1().encode()))
