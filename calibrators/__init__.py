"""Recalibrate Monte Carlo dropout logits with the homogenizing maps of Qian, Liang and Adams (JMLR 26, 2025)."""

from .approaches import Approach
from .calibration import Calibration, Prediction, fit, fit_map
from .errors import DataError
from .evaluation import evaluate
from .figures import auroc, fpr_at_95_tpr, measure
from .fitting import METHODS
from .maps import Shifted, Softplus, Spline, Temperature
from .scores import entropy, is_more_homogenous, recalibrate
from .trial import run_trial
from .validation import ValidationSet, read_validation

__all__ = [
    "METHODS",
    "Approach",
    "Calibration",
    "DataError",
    "Prediction",
    "Shifted",
    "Softplus",
    "Spline",
    "Temperature",
    "ValidationSet",
    "auroc",
    "entropy",
    "evaluate",
    "fit",
    "fit_map",
    "fpr_at_95_tpr",
    "is_more_homogenous",
    "measure",
    "read_validation",
    "recalibrate",
    "run_trial",
]
