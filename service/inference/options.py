"""What a caller may ask of one prediction."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ...calibrators import Approach, Policy
from ..calibration.versions import Version
from .answer import CalibrationUsed


class Options(BaseModel):
    """The query of the prediction routes, and the keywords of `Predictor.predict`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    approach: int | None = Field(default=None, ge=1, le=3, description="Default: 3, or the highest that was fitted.")
    top_k: int = Field(default=5, ge=1, le=1000, description="How many classes to list in `top`.")
    calibrated: bool = Field(default=True, description="False gives the plain mean of the passes.")
    max_error: float | None = Field(
        default=None, gt=0, lt=1, description="The share of accepted images that may be wrong. Default: the service's."
    )
    coverage: float | None = Field(
        default=None, gt=0, lt=1, description="How often the set must hold the true class. Default: the service's."
    )


class ResolvedOptions(NamedTuple):
    """A request's options with the defaults filled in. It fixes the version, so that no answer mixes two."""

    version: Version
    approach: Approach
    policy: Policy
    top_k: int

    @property
    def calibration_used(self) -> CalibrationUsed:
        return CalibrationUsed(self.version.number, self.version.calibration.method, int(self.approach))
