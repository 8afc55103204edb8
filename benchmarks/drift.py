"""How soon the drift monitor sees foreign images, and how seldom it errs, on the bundled model's real outputs."""

from importlib.resources import files

import numpy as np
import torch
from harness import collected, show

from calibserve.calibrators import Calibration, Policy, Prediction, read_validation, run_trial
from calibserve.calibrators.files.validation import read_unlabelled_set
from calibserve.service.calibration.versions import Version
from calibserve.service.monitoring.drift import FOREIGN_LEVELS, WINDOW_IMAGES, DriftMonitor, is_foreign

RUNS = 200
CLEAN_IMAGES = 2_000_000
random = np.random.default_rng(0)


class Scored:
    """A version's answers to the ordinary images that it was not fitted on, followed by its answers to SVHN."""

    def __init__(self, calibration, ordinary, svhn, detector):
        if detector == "entropy":
            calibration = Calibration.parse(calibration.as_format_1().encode())
        logits = torch.cat([ordinary.logits, svhn.logits]).numpy()
        features = torch.cat([ordinary.features, svhn.features]).numpy() if detector == "features" else None
        answers = calibration.apply(logits, features, Policy())
        self.version, self.labels, self.means = Version(1, calibration), ordinary.labels.numpy(), logits.mean(1)
        self.percentiles = answers.entropy_percentile if detector == "entropy" else answers.novelty_percentile

    def window(self, svhn_share=0.0, classes=100):
        """The status after a window of traffic. Each image is from SVHN with the given probability."""
        svhn = random.permutation(np.arange(len(self.labels), len(self.means)))
        svhn = svhn[: random.binomial(WINDOW_IMAGES, svhn_share)]
        ordinary = random.permutation(np.flatnonzero(np.isin(self.labels, random.permutation(100)[:classes])))
        rows = np.concatenate([svhn, ordinary])[:WINDOW_IMAGES]
        monitor, answers = DriftMonitor(), Prediction(*[None] * 4, entropy_percentile=self.percentiles[rows])
        monitor.observe(self.version, 3, self.means[rows, None], answers)
        return monitor.status(self.version)

    def false_alarms(self, images):
        """How often `foreign` begins in a stream of ordinary images, if the monitor is asked after every one."""
        stream = random.choice(self.percentiles[: len(self.labels)], images)
        above = np.array([np.cumsum(stream > level) for level in FOREIGN_LEVELS])
        counts = above[:, WINDOW_IMAGES:] - above[:, :-WINDOW_IMAGES]
        # Windows with the same counts get the same verdict, so one of each kind is judged.
        _, starts, kinds = np.unique(
            np.ravel_multi_index(counts, counts.max(1) + 1), return_index=True, return_inverse=True
        )
        verdicts = [is_foreign(stream[start + 1 :][:WINDOW_IMAGES], self.version.calibration) for start in starts]
        return int((np.diff(np.array(verdicts, int)[kinds], prepend=0) == 1).sum())


def fit(cifar, rows):
    """A calibration, and ordinary images that it has not seen. The one for 8,000 rows is the bundled model's own."""
    if rows == 8000:
        held_out = (torch.arange(len(cifar)) % 100 >= 80).nonzero()[:, 0]
        return Calibration.load(files("calibserve.models") / "bundled/calibration.json"), cifar.take(held_out)
    fitted, rest = torch.from_numpy(random.permutation(len(cifar))).tensor_split([rows])
    return run_trial(cifar.take(fitted), "ts", [3]).calibration, cifar.take(rest[:5000])


def measure(cifar, svhn, rows, detector, fits):
    versions = [Scored(*fit(cifar, rows), svhn, detector) for _ in range(fits)]

    def percent(alarm, **traffic):
        return 100 * np.mean([getattr(versions[run % fits].window(**traffic), alarm) for run in range(RUNS)])

    return {
        "detector": detector,
        "fitted on": rows,
        **{f"{share:.0%} SVHN: foreign %": percent("foreign", svhn_share=share) for share in (0.1, 0.3, 1)},
        "5 classes: foreign %": percent("foreign", classes=5),
        "5 classes: shifted %": percent("shifted", classes=5),
        "clean: shifted %": percent("shifted"),
        "false foreign a million": sum(each.false_alarms(CLEAN_IMAGES // fits) for each in versions)
        * 1e6
        / CLEAN_IMAGES,
    }


if __name__ == "__main__":
    cifar = read_validation(collected("cifar100-test"))
    svhn = read_unlabelled_set(collected("svhn"), cifar)
    cases = [
        (8000, "features", 1),
        (5000, "features", 2),
        (1000, "features", 5),
        (200, "features", 10),
        (5000, "logits", 2),
        (5000, "entropy", 1),
    ]
    show(f"Windows of up to {WINDOW_IMAGES} images, {RUNS} a cell", [measure(cifar, svhn, *case) for case in cases])
