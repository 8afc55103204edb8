"""A small summary of what rows of logits look like before calibration, for comparing one set of images with another."""

from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from .copies import count_distinct
from .summaries import middles
from .validation_set import ValidationSet

_QUANTILES = 200
# More rows than this are summarised from a random sample, whose error is far below any difference that matters.
_SAMPLE_ROWS = 20_000

_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Quantiles = Annotated[tuple[FiniteFloat, ...], Field(min_length=1, max_length=1000)]


class Profile(BaseModel):
    """It is made from each row's mean over the passes, so it depends on no map, and hardly on the number of passes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    distinct_rows: Annotated[int, Field(ge=1, lt=2**31)]
    accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    """None for rows without labels."""
    class_counts: tuple[_Count, ...] = Field(default=(), repr=False)
    """How many rows were predicted to be each class. It is empty where that is not known."""
    scores: dict[str, _Quantiles] = Field(default={}, repr=False)
    """Evenly spaced quantiles of each score, by a name that can be shown to a person."""

    @classmethod
    def of(cls, data: ValidationSet) -> Self:
        return cls.of_means(data.logits.mean(1).cpu().numpy(), data.labels.cpu().numpy())

    @classmethod
    def of_means(
        cls, means: NDArray[Any], labels: NDArray[Any] | None = None, distinct_rows: int | None = None
    ) -> Self:
        """From mean logits [N, C]. Give `distinct_rows` if it is known, to save counting them."""
        predicted = means.argmax(1)
        sample = means[np.random.default_rng(0).permutation(len(means))[:_SAMPLE_ROWS]].astype(np.float64)
        return cls(
            distinct_rows=distinct_rows or count_distinct(means),
            accuracy=None if labels is None else float((predicted == labels).mean()),
            class_counts=np.bincount(predicted, minlength=means.shape[1]).tolist(),
            scores={name: quantiles(values) for name, values in _scores(sample).items()},
        )

    def with_scores(self, scores: dict[str, NDArray[Any]]) -> Self:
        """This profile with more scores, each given as one value a row."""
        added = {name: quantiles(values) for name, values in scores.items()}
        return self.model_copy(update={"scores": self.scores | added})


def quantiles(values: NDArray[Any]) -> tuple[float, ...]:
    return tuple(np.sort(values)[middles(len(values), _QUANTILES)].tolist())


def _scores(means: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    others = np.partition(means, -1)
    top, others = others[:, -1], others[:, :-1]
    second = others.max(1)
    # The log-odds of the top class, which go on telling rows apart after its probability has rounded to 1.
    confidence = top - second - np.log(np.exp(others - second[:, None]).sum(1))
    scores = {"confidence": confidence, "spread of the logits": means.std(1)}
    # Log-probabilities, which are never positive, have lost the level that the network's own logits have.
    return scores | {"largest logit": top} if top.max() > 1e-3 else scores
