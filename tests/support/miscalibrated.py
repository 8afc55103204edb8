"""Seeded logits whose errors of calibration no single temperature can mend."""

import numpy as np

from support.data import synthetic


def _labelled(logits, true_logits, seed):
    return logits, (true_logits + np.random.default_rng(seed + 1000).gumbel(size=true_logits.shape)).argmax(1)


def wavy(rows, seed=0):
    """The right temperature rises and falls with the gap between the two best classes."""
    logits, _ = synthetic(rows, 2, seed=seed)
    means = logits.mean(1)
    gap = np.diff(np.sort(means)[:, -2:])
    return _labelled(logits, 0.6 * np.exp(np.sin(2 * gap)) * means, seed)


def biased(rows, seed=0):
    """The network underrates class 0 and overrates class 1."""
    logits, _ = synthetic(rows, 2, seed=seed)
    return _labelled(logits, 0.6 * logits.mean(1) + [2, -2, 0, 0, 0], seed)
