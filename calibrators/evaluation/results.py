"""What an evaluation finds."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from ..fitting.fitter import Method
from ..maps import Map
from ..prediction import Policy
from ..quality import Bin

HELD_OUT = "held-out"
"""Figures are kept by the name of their set, and this is the name of the validation rows that a split tests on."""

POINT, DROPOUT_OFF = "point", "dropout off"


@dataclass(frozen=True)
class Spread:
    mean: float
    sd: float


@dataclass(frozen=True)
class Result:
    """One method in one setting. A setting is an approach, or a single pass with dropout on or off."""

    setting: str
    method: str
    figures: dict[str, dict[str, Spread]]
    """By set and then by name, over the splits. An OOD set is missing if it lacks the logits that the setting reads."""
    map: Map
    """The first split's map."""
    scores: dict[str, Tensor]
    """The first split's scores [3, N], by set."""
    reliability: tuple[Bin, ...]
    """The reliability diagram of every split's test rows together."""

    def mean(self, figure: str, where: str = HELD_OUT) -> float:
        return self.figures[where][figure].mean


@dataclass(frozen=True)
class Acceptance:
    max_error: float
    share_accepted: float
    error: float | None
    """The share of the accepted test rows that were wrong, if any were accepted."""


@dataclass(frozen=True)
class SetSize:
    coverage: float
    mean_size: float
    covered: float
    """The share of the test rows whose set held the true class."""


@dataclass(frozen=True)
class Detection:
    """How well one score tells an OOD set from the test rows."""

    auroc: float
    fpr95: float
    flagged: float
    held_out_flagged: float


@dataclass(frozen=True)
class ForeignSet:
    detector: str
    """Whether novelty came from "features" or, where either set has none, from "logits"."""
    scores: dict[str, Detection]
    """Novelty, followed by the paper's scores."""


@dataclass(frozen=True)
class Decisions:
    """What a service would answer for the test rows, after a refit on the other rows. All of its splits are pooled."""

    method: Method
    splits: int
    policy: Policy
    held_out_flagged: float
    accept: tuple[Acceptance, ...]
    sets: tuple[SetSize, ...]
    ood: dict[str, ForeignSet]
    error_curve: tuple[tuple[float, float], ...]
    """Pairs of a share of the test rows, taken most confident first, and the error rate among them."""


@dataclass(frozen=True)
class Evaluation:
    rows: int
    passes: int
    classes: int
    splits: int
    ood: tuple[str, ...]
    logit_range: tuple[float, float]
    results: tuple[Result, ...]
    decisions: Decisions

    @property
    def settings(self) -> list[str]:
        return list(dict.fromkeys(result.setting for result in self.results))

    @property
    def served_setting(self) -> str:
        """The setting that the service uses by default."""
        return "approach 3" if self.passes > 1 else POINT

    def before_and_after(self, setting: str) -> tuple[Result, Result]:
        """No calibration, and the method that `decisions` uses. If that method does not suit the setting, another."""
        results = {result.method: result for result in self.results if result.setting == setting}
        return results["none"], results.get(self.decisions.method, list(results.values())[-1])

    def as_json(self) -> dict[str, Any]:
        def plain(figures: dict[str, Spread]) -> dict[str, object]:
            return {name: asdict(spread) for name, spread in figures.items()}

        results = [
            {
                "setting": result.setting,
                "method": result.method,
                **plain(result.figures[HELD_OUT]),
                "ood": {name: plain(figures) for name, figures in result.figures.items() if name != HELD_OUT},
            }
            for result in self.results
        ]
        shape = {name: getattr(self, name) for name in ("rows", "passes", "classes", "splits")}
        return shape | {"results": results, "decisions": asdict(self.decisions)}
