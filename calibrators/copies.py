"""Find rows of logits that are copies or near-copies of each other, so that an image counts only once.

No fixed distance suits every model: with two classes distinct images lie close together, and with a hundred they lie
far apart. So copies are recognised by a gap in the distances between rows. Pairs of copies lie below it, and all other
pairs lie well above it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# More rows than this are counted from a random sample, since every pair is compared.
_SAMPLE_ROWS = 1000
# Among distinct rows on a line, the closest pair but k is R times as far apart as the one before with probability R⁻ᵏ,
# and less often in more dimensions. A gap counts if it is rarer than this, and spans at least the factor below.
_GAP_BY_CHANCE = 1e-3
_SMALLEST_GAP = 2
# Copies lie within this fraction of the distance between unrelated rows, or a tight class could count as one image.
_LARGEST_RADIUS = 0.2


def near_copies(rows: NDArray[Any]) -> NDArray[np.bool_]:
    """For rows [N, C], a matrix [N, N] whose entry (i, j) says whether row j is row i or a copy of it."""
    rows = rows - rows.mean(1, keepdims=True, dtype=np.float64)
    squares = np.square(rows).sum(1, keepdims=True)
    length = float(np.sqrt(np.median(squares))) or 1.0
    rounding = 1e-6 * length
    distances = np.sqrt(np.maximum(squares + squares.T - 2 * (rows @ rows.T), 0))
    pairs = np.sort(distances[np.triu_indices(len(rows), 1)]).clip(rounding)
    # If nearly all the rows are one image, there are no unrelated pairs to measure, and a row's length stands in.
    unrelated = np.max(pairs[: len(pairs) * 3 // 4 + 1], initial=0.1 * length)
    close = np.arange(np.searchsorted(pairs, _LARGEST_RADIUS * unrelated))
    # One pair in a hundred may lie inside the gap, since distinct images are now and then nearly alike.
    beyond = np.append(pairs, unrelated).take(close + 1 + close // 100, mode="clip")
    is_gap = beyond > pairs[close] * np.maximum(_GAP_BY_CHANCE ** (-1 / (close + 1)), _SMALLEST_GAP)
    copies: NDArray[np.bool_] = distances <= np.max(pairs[close], where=is_gap, initial=rounding)
    return copies | np.eye(len(rows), dtype=bool)


def count_distinct(rows: NDArray[Any]) -> int:
    """How many distinct rows would tell as much as these do. This is Kish's effective sample size.

    Ten rows repeated a hundred times count as ten. Uneven repeats count for less than the rows that differ, because
    the most repeated rows decide a fit.
    """
    sample = rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLE_ROWS]]
    pairs = len(sample) * (len(sample) - 1)
    share_of_pairs = (int(near_copies(sample).sum()) - len(sample)) / max(pairs, 1)
    copies_per_row = share_of_pairs * (len(rows) - 1)
    # A few stray pairs, which chance alone can give, are not held against the rows.
    return len(rows) if copies_per_row < 0.05 else round(len(rows) / (1 + copies_per_row))
