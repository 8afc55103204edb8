"""Whether the rows of a new fit resemble the active version's data, or the traffic that the service has lately seen."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from ...calibrators import Calibration, Policy, ValidationSet
from ...calibrators.differences import CLASS_MIX, Difference, differences, excess, share_difference
from ...calibrators.profile import Profile
from .versions import Version

MIN_TRAFFIC_IMAGES = 200

# How often each comparison may refuse a true sample by chance. About five are made.
_CHANCE = 0.002
# The active version scores at most this many of an upload's rows.
_SAMPLE_ROWS = 4000
# Rows from another network lie far from the active version's logits. Ordinary rows have a tenth above this percentile.
_ODD_PERCENTILE, _ODD_SHARE_TOLERANCE = 0.9, 0.4
# A version of format 1 has no record of its class mix, so rows must cover this share of what an even mix would cover.
_LEAST_CLASS_COVERAGE = 0.4
# How far accuracy may rise, as Cohen's h, for each unit by which confidence has risen and the class mix has moved.
_RISE_WITH_CONFIDENCE, _RISE_WITH_CLASS_MIX = 2.5, 0.3


@dataclass(frozen=True)
class RecentTraffic:
    mean_logits: NDArray[np.float32]
    """[N, C] for the latest distinct images, newest first."""


def find_mismatch(
    profile: Profile, data: ValidationSet | None, active: Version, traffic: RecentTraffic | None
) -> str | None:
    """Say how the rows differ from both references, or return None if they resemble one, or there is neither.

    A calibration file has a profile but no `data`, so less can be told about it.
    """
    if data is not None:
        data = data.take(torch.from_numpy(np.random.default_rng(0).permutation(len(data))[:_SAMPLE_ROWS])).to("cpu")
    unlike, unexplained = [], []
    if active.number is not None:
        rows, reference = _comparable(profile, data, active.calibration)
        changes = differences(rows, reference, _CHANCE) | _oddities(data, active.calibration)
        accuracy = _accuracy_difference(rows, reference, active.calibration)
        if not (found := _describe([accuracy, *changes.values()])):
            return None
        unlike.append(f"the data of version {active.number} ({found})")
        unexplained.append(_less_what_scores_explain(accuracy, rows, reference, changes))

    found = ""
    for each in _against_traffic(profile, data, active.calibration, traffic):
        if not (found := _describe([*each, *unexplained])):
            return None
    if found:
        return " and unlike ".join([*unlike, f"recent traffic ({found})"])
    if unlike:
        return f"{unlike[0]}, and there are under {MIN_TRAFFIC_IMAGES} recent images to compare them with instead"
    return None


def _comparable(profile: Profile, data: ValidationSet | None, calibration: Calibration) -> tuple[Profile, Profile]:
    """The new rows and the calibration's rows, as profiles whose scores mean the same."""
    if calibration.profile is not None:
        return profile, calibration.profile
    # Format 1 kept only its rows' calibrated scores, so the new rows are put through the same calibration.
    approach = calibration.choose(None)
    entropy, variation_ratio, disagreement = map(np.array, calibration.references[approach])
    held_out = calibration.held_out.get(approach)
    accuracy = held_out.after.accuracy if held_out else 1 - variation_ratio.mean()
    reference = Profile(distinct_rows=max(calibration.rows, 1), accuracy=float(np.clip(accuracy, 0, 1)))
    if data is None:
        return profile, reference
    new = calibration.apply(data.logits.numpy(), None, Policy())
    scores = {"confidence": -new.variation_ratio, "entropy": new.entropy}
    if data.passes == calibration.passes != 1:  # Disagreement grows with the number of passes.
        scores["disagreement between passes"] = new.mutual_information
    old = {"confidence": -variation_ratio, "entropy": entropy, "disagreement between passes": disagreement}
    return profile.with_scores(scores), reference.with_scores(old)


def _accuracy_difference(rows: Profile, reference: Profile, calibration: Calibration) -> Difference:
    if rows.accuracy is None or reference.accuracy is None:
        return Difference("accuracy is not known", 0, 0, 0)
    # Format 1 measured its accuracy only on the fifth of its rows that it held out.
    measured_on = reference.distinct_rows / (5 if calibration.profile is None else 1)
    return share_difference("accuracy", rows.accuracy, reference.accuracy, rows.distinct_rows, measured_on, _CHANCE)


def _oddities(data: ValidationSet | None, calibration: Calibration) -> dict[str, Difference]:
    """What only the rows themselves can show: logits of another network, and labels from just a few classes."""
    if data is None:
        return {}
    found = {}
    if (novelty := calibration.novelty) is not None:
        # Only an excess counts, since the rows that the detector was fitted on look more familiar than new ones.
        share = max((novelty.percentile(data.logits.numpy(), None) > _ODD_PERCENTILE).mean(), 1 - _ODD_PERCENTILE)
        name = "the share of unfamiliar logits"
        odd = share_difference(name, share, 1 - _ODD_PERCENTILE, len(data), novelty.reference_rows, _CHANCE)
        found["novelty"] = replace(odd, tolerance=_ODD_SHARE_TOLERANCE)
    if calibration.profile is None:
        seen, expected = len(data.labels.unique()), data.classes * (1 - (1 - 1 / data.classes) ** len(data))
        description = f"they have {seen} of the {data.classes} classes"
        found[CLASS_MIX] = Difference(description, 1 - seen / expected, 1 - _LEAST_CLASS_COVERAGE, 0)
    return found


def _less_what_scores_explain(
    accuracy: Difference, rows: Profile, reference: Profile, changes: dict[str, Difference]
) -> Difference:
    """Traffic has no known accuracy, so rows that resemble it are still held to the active version's, within reason.

    Changed images can lose any amount of accuracy, but they gain it only along with confidence or another class mix.
    Rows whose scores have not changed, and whose accuracy has, were selected by their labels or labelled wrongly.
    """
    if "confidence" not in changes:  # A file's scores cannot be compared with those of a version of format 1.
        return replace(accuracy, size=0)
    if (rows.accuracy or 0) < (reference.accuracy or 0):
        return replace(accuracy, size=0) if any(each.is_real for each in changes.values()) else accuracy
    # Samples of the same images typically differ by up to half of the noise, and that much explains nothing.
    surer = excess(rows.scores["confidence"], reference.scores["confidence"]) - changes["confidence"].noise / 2
    explained = _RISE_WITH_CONFIDENCE * max(surer, 0)
    if CLASS_MIX in changes:
        explained += _RISE_WITH_CLASS_MIX * max(changes[CLASS_MIX].size, 0)
    return replace(accuracy, size=accuracy.size - explained)


def _against_traffic(
    profile: Profile, data: ValidationSet | None, calibration: Calibration, traffic: RecentTraffic | None
) -> Iterator[Iterable[Difference]]:
    """Compare with ever longer stretches of the latest traffic, since nobody knows when it last changed."""
    if traffic is None or traffic.mean_logits.shape[1] != len(profile.class_counts):
        return
    means, scores = traffic.mean_logits, {}
    if data is not None and (novelty := calibration.novelty) is not None and len(means) >= MIN_TRAFFIC_IMAGES:
        name = "novelty of the logits"
        profile = profile.with_scores({name: novelty.percentile(data.logits.mean(1, keepdim=True).numpy(), None)})
        scores[name] = novelty.percentile(means[:, None], None)
    length = MIN_TRAFFIC_IMAGES
    while length // 2 < len(means):
        latest = Profile.of_means(means[:length]).with_scores({name: each[:length] for name, each in scores.items()})
        if latest.distinct_rows >= MIN_TRAFFIC_IMAGES:
            yield differences(profile, latest, _CHANCE).values()
        length *= 2


def _describe(found: Iterable[Difference]) -> str:
    """The first two differences that matter, in words. It is empty if none does."""
    return ", and ".join([each.description for each in found if each.matters][:2])
