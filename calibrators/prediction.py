"""What a caller may choose for a prediction, and what the prediction holds."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from .errors import DataError

T = TypeVar("T")


@dataclass(frozen=True)
class Policy:
    """Choices that can differ from one request to the next with no refit."""

    approach: int | None = None
    """By default, the highest approach that was fitted."""
    max_error: float = 0.05
    """The largest share of accepted images that may be wrong."""
    coverage: float = 0.9
    """The probability that a prediction set holds the true class."""
    ood_percentile: float = 0.95
    """An image whose novelty percentile is above this is flagged."""

    def __post_init__(self) -> None:
        for name in ("max_error", "coverage", "ood_percentile"):
            if not 0 < getattr(self, name) < 1:
                raise DataError(f"{name} must be greater than 0 and less than 1, not {getattr(self, name)}")


DEFAULT_POLICY = Policy()


@dataclass(frozen=True)
class Prediction(Generic[T]):
    """Each field has one entry for each row of logits, and is None where the calibration cannot give it.

    Numbers are float64. A percentile is the share of validation rows that scored lower.
    """

    probabilities: T
    entropy: T
    variation_ratio: T
    mutual_information: T
    entropy_percentile: T | None = None
    variation_ratio_percentile: T | None = None
    mutual_information_percentile: T | None = None
    novelty_percentile: T | None = None
    flagged: T | None = None
    """bool [N]: whether the image looks unlike the validation images."""
    accepted: T | None = None
    """bool [N]: whether the answer may be used without review."""
    prediction_set: T | None = None
    """bool [N, C]: which classes are in each row's set."""
