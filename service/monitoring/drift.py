"""Watch a replica's latest images for ones unlike the validation set, and for a change among the familiar ones."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import betabinom

from ...calibrators import Calibration, Prediction
from ...calibrators.copies import near_copies
from ...calibrators.differences import differences
from ...calibrators.profile import Profile, quantiles
from ..calibration.resemblance import RecentTraffic
from ..calibration.versions import Version

WINDOW_IMAGES = 400
WINDOW_SECONDS = 3600
MIN_IMAGES = 50

# The gate compares uploads with more images than the window holds. Their logits are bounded to 32 MiB.
_KEPT_IMAGES, _KEPT_LOGITS = 8000, 2**23
# How often one test of one window may raise an alarm on clean traffic, allowing for the reference being a sample too.
_FOREIGN_CHANCE, _SHIFT_CHANCE = 3e-7, 1e-7
# Traffic is foreign when too many images lie above one of these percentiles: more than chance gives, and more than the
# share beside it, which familiar images of a few unusual classes seldom reach. The highest level sees a few very
# odd images, and the lowest sees many slightly odd ones.
FOREIGN_LEVELS = {0.99: 0.045, 0.98: 0.065, 0.95: 0.13}
_UNIFORM = quantiles(np.linspace(0, 1, 1000))


@dataclass(frozen=True)
class Drift:
    foreign: bool
    """Too many of the images are unlike the validation set."""
    shifted: bool
    """The images are familiar, but their class mix or difficulty has changed. It is never set with `foreign`."""
    images: int
    """How many distinct images this is judged from."""


class _Image(NamedTuple):
    mean_logits: bytes
    version: int | None
    time: float
    percentile: float
    """Of novelty, or of entropy where the version has no novelty detector."""


class DriftMonitor:
    """Remembers the latest distinct images, and does the statistics only when asked. Any thread may call it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._images: OrderedDict[bytes, _Image] = OrderedDict()

    def observe(self, version: Version, approach: int, logits: NDArray[Any], prediction: Prediction[Any]) -> None:
        """Note a request's logits [N, L, C]. An image is known by its logits, so it counts once under any approach."""
        percentiles = prediction.novelty_percentile
        if percentiles is None:
            percentiles = prediction.entropy_percentile
        room = max(1, min(_KEPT_IMAGES, _KEPT_LOGITS // logits.shape[2]))
        now = self._clock()
        images = [
            _Image(
                (logits[row].sum(0, np.float32) / logits.shape[1]).tobytes(),
                version.number,
                now,
                0.0 if percentiles is None else float(percentiles[row]),
            )
            for row in range(len(logits))[-room:]
        ]
        with self._lock:
            for image in images:
                self._images[image.mean_logits] = image
                self._images.move_to_end(image.mean_logits)
            while len(self._images) > room:
                self._images.popitem(last=False)

    def status(self, version: Version) -> Drift:
        """Judge the latest images that `version` answered. Those of another version had another reference."""
        since = self._clock() - WINDOW_SECONDS
        answered = (each for each in self._newest_first() if each.version == version.number and each.time > since)
        window = list(itertools.islice(answered, WINDOW_IMAGES))
        means = _stack(window)
        if not len(means):
            return Drift(foreign=False, shifted=False, images=0)
        # The same image can give slightly different logits in another batch, or from a caller's own dropout.
        distinct = np.flatnonzero(~np.tril(near_copies(means), -1).any(1))
        if version.number is None or len(distinct) < MIN_IMAGES:
            return Drift(foreign=False, shifted=False, images=len(distinct))
        percentiles = np.array([window[index].percentile for index in distinct])
        foreign = is_foreign(percentiles, version.calibration)
        shifted = not foreign and _is_shifted(means[distinct], percentiles, version.calibration)
        return Drift(foreign, shifted, len(distinct))

    def recent(self) -> RecentTraffic:
        """The latest images under any version, for the gate."""
        return RecentTraffic(_stack(self._newest_first()))

    def _newest_first(self) -> list[_Image]:
        with self._lock:
            return list(reversed(self._images.values()))


def is_foreign(percentiles: NDArray[np.float64], calibration: Calibration) -> bool:
    """The share of all images above a percentile of m reference rows has a beta distribution, which sets the slack."""
    rows = calibration.rows if calibration.novelty is None else calibration.novelty.reference_rows
    for level, least_share in FOREIGN_LEVELS.items():
        above, reference_above = int((percentiles > level).sum()), (1 - level) * rows
        if above >= least_share * len(percentiles):
            tail = np.arange(above, len(percentiles) + 1)
            chance = betabinom.pmf(tail, len(percentiles), reference_above + 1, rows - reference_above + 1).sum()
            if chance < _FOREIGN_CHANCE:
                return True
    return False


def _is_shifted(means: NDArray[np.float32], percentiles: NDArray[np.float64], calibration: Calibration) -> bool:
    traffic, reference = Profile.of_means(means, distinct_rows=len(means)), calibration.profile
    if reference is None:  # A calibration of format 1 knows only how entropy was distributed.
        traffic = traffic.with_scores({"entropy": percentiles})
        reference = Profile(distinct_rows=max(calibration.rows, 1), scores={"entropy": _UNIFORM})
    return any(each.matters for each in differences(traffic, reference, _SHIFT_CHANCE).values())


def _stack(images: list[_Image]) -> NDArray[np.float32]:
    """Mean logits [N, C]. With no model, callers may change their class count, and only the newest run is kept."""
    size = len(images[0].mean_logits) if images else 0
    rows = list(itertools.takewhile(lambda row: len(row) == size, (each.mean_logits for each in images)))
    return np.frombuffer(b"".join(rows), np.float32).reshape(len(rows), size // 4)
