"""The steps from logits to probabilities, scores and decisions, in NumPy and with bounded memory."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .approaches import Approach
from .chunks import in_chunks
from .guarantees import AcceptRule, Guarantees
from .recalibration import Recalibration
from .scores import Averaged, average, probabilities_and_scores

Values: TypeAlias = NDArray[Any]


class Served(NamedTuple):
    probabilities: Values
    entropy: Values
    variation_ratio: Values
    mutual_information: Values
    raw_entropy: Values
    """The entropy before calibration, which the novelty detector reads."""
    sure: Values | None = None
    prediction_set: Values | None = None


def score_logits(
    logits: Values, recalibration: Recalibration, guarantees: Guarantees | None, rule: AcceptRule, coverage: float
) -> Served:
    """The passes are averaged a few rows at a time. The many small steps after that take many more rows at once."""
    # Under approaches 1 and 2 the raw average is only compared with thresholds, and float32 is enough for that.
    precision = np.float64 if recalibration.approach is Approach.EQUIVALENT_LOGIT else np.float32

    def average_passes(chunk: Values) -> tuple[Values, ...]:
        raw = average(np.asarray(chunk, precision))
        return *raw, *recalibration.apply_map(chunk, raw)

    def score_rows(block: Values) -> tuple[Values, ...]:
        *raw_parts, logs, mutual_information = in_chunks(lambda rows: average_passes(block[rows]), block)
        raw = Averaged(*raw_parts)
        scored = probabilities_and_scores(Averaged(recalibration.correct(logs), mutual_information))
        _, raw_entropy, _, _ = probabilities_and_scores(raw)
        if guarantees is None:
            return *scored, raw_entropy
        by_scorer = guarantees.scorer(block, raw).log_probabilities
        return *scored, raw_entropy, *guarantees.decide(by_scorer, scored[0], rule, coverage)

    return Served(*in_chunks(lambda rows: score_rows(logits[rows]), logits[:, 0]))
