"""Calibrations described for people: the same facts in the API's JSON and on the command line."""

from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from ...calibrators import Calibration, Shifted, Softplus, Spline, Temperature
from ...calibrators.maps import Map
from .store import Version


def parameters(map_: Map) -> dict[str, Any]:
    described = {**parameters(map_.inner), "w": map_.w} if isinstance(map_, Shifted) else asdict(map_)
    if isinstance(map_, Temperature | Softplus):  # Ours multiplies; most libraries divide.
        described["divisor"] = 1 / map_.max_slope
    return described | {"kind": map_.kind, "homogenizing": map_.max_slope <= 1}


def notes(calibration: Calibration) -> list[str]:
    said = []
    if calibration.normalised:
        said.append(
            "The rows were probabilities or log-probabilities, which have lost the logits' offsets. Unless the model "
            "itself ends in a log-softmax, only what is shift invariant is fitted: approach 3, and ts."
        )
    if steep := [str(approach) for approach, map_ in calibration.maps.items() if map_.max_slope > 1]:
        said.append(
            f"Under approach {', '.join(steep)} the slope exceeds 1, so it is not homogenizing: entropy can fall."
        )
    if 0 < calibration.rows < 1000:
        said.append(f"With {calibration.rows} rows the fit and its figures are noisy; use 1,000 or more.")
    return said


def calibration_report(calibration: Calibration) -> dict[str, Any]:
    return {
        **calibration.model_dump(include={"method", "rows", "passes", "classes", "fingerprint", "data_digest"}),
        "approaches": [int(approach) for approach in calibration.maps],
        "parameters": {str(approach): parameters(map_) for approach, map_ in calibration.maps.items()},
        "held_out": {str(approach): asdict(figures) for approach, figures in calibration.held_out.items()},
        "notes": notes(calibration),
    }


def version_report(version: Version) -> dict[str, Any]:
    created = version.created.isoformat() if version.created else None
    return {
        "version": version.number,
        "created": created,
        "reason": version.reason,
        **calibration_report(version.calibration),
    }


def calibration_summary(calibration: Calibration) -> str:
    rows = [
        {
            "approach": int(approach),
            "map": _formula(calibration.maps[approach]),
            "NLL": f"{held.before.nll:.4f} → {held.after.nll:.4f}",
            "ECE": f"{held.before.ece:.2%} → {held.after.ece:.2%}",
            "accuracy": f"{held.before.accuracy:.2%} → {held.after.accuracy:.2%}",
        }
        for approach, held in calibration.held_out.items()
    ]
    heading = (
        f"{calibration.method} on {calibration.rows:,} rows × {calibration.passes} passes × {calibration.classes} "
        f"classes. Figures are before → after, on a held-out fifth."
    )
    return "\n\n".join([heading, tabulate(rows, "keys"), *notes(calibration)])


def _formula(map_: Map) -> str:
    match map_:
        case Temperature(t):
            return f"T={t:.4g} (1/T={1 / t:.4g})"
        case Softplus(a, b, c):
            return f"a={a:.4g} b={b:.4g} c={c:.4g} (1/c={1 / c:.4g})"
        case Spline(_, slopes):
            return "slopes " + " ".join(f"{slope:.2g}" for slope in slopes)
        case Shifted(inner):
            return f"{_formula(inner)}, shifted"
