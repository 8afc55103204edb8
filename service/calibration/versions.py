"""A calibration as the store keeps it: numbered, dated, and never changed."""

from dataclasses import dataclass
from datetime import datetime

from ...calibrators.calibration import UNCALIBRATED, Calibration


@dataclass(frozen=True, eq=False)
class Version:
    number: int | None
    calibration: Calibration
    created: datetime | None = None
    reason: str = ""


NO_VERSION = Version(None, UNCALIBRATED)
