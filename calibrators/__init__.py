"""Recalibrate Monte Carlo dropout logits with the homogenizing maps of Qian, Liang and Adams (JMLR 26, 2025)."""

from .approaches import Approach
from .calibration import Calibration
from .errors import DataError
from .evaluation.protocol import evaluate
from .files.validation import read_validation
from .fitting.calibrate import fit, fit_map
from .fitting.fitter import METHODS
from .fitting.holdout import run_trial
from .maps import Shifted, Softplus, Spline, Temperature
from .prediction import Policy, Prediction
from .quality import auroc, fpr_at_95_tpr, measure
from .recalibration import recalibrate
from .scores import entropy, is_more_homogenous
from .validation_set import ValidationSet

__all__ = [
    "METHODS",
    "Approach",
    "Calibration",
    "DataError",
    "Policy",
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
