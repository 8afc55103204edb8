"""Describe calibrations for people. The API's JSON and the command line's text give the same facts."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from ...calibrators import Approach, Calibration, Policy, Shifted, Softplus, Spline, Temperature
from ...calibrators.maps import Map
from ...calibrators.prediction import DEFAULT_POLICY

if TYPE_CHECKING:
    from .versions import Version

# The tables show these values, and those of the policy.
_ERRORS = (0.01, 0.02, 0.05, 0.1)
_COVERAGES = (0.8, 0.9, 0.95, 0.99)
_CORRECTIONS = {"class_terms": "per-class terms", "image_temperature": "a temperature for each image"}


def calibration_report(calibration: Calibration, policy: Policy = DEFAULT_POLICY) -> dict[str, Any]:
    approaches = list(calibration.maps)
    guarantees = {str(each): _guarantees(calibration, each, policy) for each in approaches if calibration.guarantees}
    return {
        **calibration.model_dump(include={"method", "rows", "passes", "classes", "fingerprint", "data_digest"}),
        "approaches": [int(approach) for approach in approaches],
        "chosen": {str(approach): _steps(calibration, approach) for approach in approaches},
        "parameters": {str(approach): _parameters(calibration, approach) for approach in approaches},
        "held_out": {str(approach): asdict(figures) for approach, figures in calibration.held_out.items()},
        "novelty": calibration.novelty.kind if calibration.novelty else None,
        "guarantees": guarantees or None,
        "notes": _notes(calibration, policy),
    }


def version_report(version: "Version", policy: Policy = DEFAULT_POLICY) -> dict[str, Any]:
    return {
        "version": version.number,
        "created": version.created.isoformat() if version.created else None,
        "reason": version.reason,
        **calibration_report(version.calibration, policy),
    }


def calibration_summary(calibration: Calibration, policy: Policy = DEFAULT_POLICY) -> str:
    approach = _shown_approach(calibration, policy)
    passes = "1 pass" if calibration.passes == 1 else f"{calibration.passes} passes"
    parts = [
        f"{calibration.method} on {calibration.rows:,} rows × {passes} × {calibration.classes} classes. "
        f"Figures are before → after, on a held-out fifth."
    ]
    if calibration.chosen or calibration.corrections:
        parts[0] += f"\n{'It chose' if calibration.chosen else 'The steps are'} {_steps(calibration, approach)}."
    figures = [
        {
            "approach": int(each),
            "map": _formula(calibration.maps[each]),
            "NLL": f"{held.before.nll:.4f} → {held.after.nll:.4f}",
            "ECE": f"{held.before.ece:.2%} → {held.after.ece:.2%}",
            "accuracy": f"{held.before.accuracy:.2%} → {held.after.accuracy:.2%}",
        }
        for each, held in calibration.held_out.items()
    ]
    parts.append(tabulate(figures, "keys"))
    if calibration.guarantees:
        tables = _guarantees(calibration, approach, policy)
        accept = [(_percent(row["max_error"]), _acceptance(row)) for row in tables["accept"]]
        sets = [(_percent(row["coverage"]), f"{row['mean_size']:.2f}") for row in tables["sets"]]
        parts += [
            f"Guarantees under approach {approach}, for images like these:",
            tabulate(accept, ("error allowed", "share accepted")),
            tabulate(sets, ("coverage", "mean set size"), disable_numparse=True),
        ]
    return "\n\n".join(parts + _notes(calibration, policy))


def parameters(map_: Map) -> dict[str, Any]:
    described = {**parameters(map_.inner), "w": map_.w} if isinstance(map_, Shifted) else asdict(map_)
    if isinstance(map_, Temperature | Softplus):  # Our temperature multiplies the logits, and most libraries' divides.
        described["divisor"] = 1 / map_.max_slope
    return described | {"kind": map_.kind, "homogenizing": map_.max_slope <= 1}


def _guarantees(calibration: Calibration, approach: Approach, policy: Policy) -> dict[str, list[dict[str, Any]]]:
    guarantees = calibration.guarantees
    assert guarantees is not None
    errors, coverages = sorted({*_ERRORS, policy.max_error}), sorted({*_COVERAGES, policy.coverage})
    return {
        "accept": [_accept_row(calibration, approach, replace(policy, max_error=error)) for error in errors],
        "sets": [{"coverage": each, "mean_size": guarantees.mean_set_size(approach, each)} for each in coverages],
    }


def _accept_row(calibration: Calibration, approach: Approach, policy: Policy) -> dict[str, Any]:
    guarantees, rule = calibration.guarantees, calibration.accept_rule(approach, policy)
    assert guarantees is not None
    share = guarantees.share_accepted(rule)
    rows_needed = None if share else int(float(f"{calibration.rows * guarantees.growth_needed(rule):.2g}"))
    return {"max_error": policy.max_error, "share_accepted": share, "rows_needed": rows_needed}


def _notes(calibration: Calibration, policy: Policy) -> list[str]:
    notes = []
    if calibration.guarantees:
        row = _accept_row(calibration, _shown_approach(calibration, policy), policy)
        if row["rows_needed"]:
            notes.append(
                f"These rows cannot certify an error of {_percent(policy.max_error)}, so every decision is review. It "
                f"would take about {row['rows_needed']:,} rows, provided that the model's surest answers are that "
                f"reliable. Refit on more rows, or allow a larger error."
            )
        if (
            calibration.novelty
            and calibration.novelty.kind == "features"
            and calibration.guarantees.novelty_by_features is None
        ):
            notes.append(
                "These rows had no features, so the novelty detector of the previous version is kept, and the error "
                "bound allows for the worst that its flags could do. A file from calibserve collect accepts more."
            )
    if calibration.per_class_gain:
        notes.append(
            f"Per-class terms would lower the held-out NLL by {calibration.per_class_gain:.3f}. To add them, refit "
            f"with per-class terms on (per_class=true, or --per-class). They can change the predicted class, and they "
            f"learn the class mix of these rows, so use them only if your traffic has the same mix."
        )
    if calibration.normalised:
        notes.append(
            "The rows were probabilities or log-probabilities, which have lost the logits' offsets. Unless the model "
            "itself ends in a log-softmax, only what is shift invariant is fitted: approach 3, and ts."
        )
    if steep := [str(approach) for approach, map_ in calibration.maps.items() if map_.max_slope > 1]:
        notes.append(
            f"Under approach {', '.join(steep)} the slope exceeds 1, so it is not homogenizing: entropy can fall."
        )
    if 0 < calibration.rows < 1000:
        notes.append(f"With {calibration.rows} rows the fit and its figures are noisy; use 1,000 or more.")
    return notes


def _shown_approach(calibration: Calibration, policy: Policy) -> Approach:
    """The policy's approach. A version that was fitted without it is described under its own default."""
    return calibration.choose(policy.approach if policy.approach in calibration.maps else None)


def _steps(calibration: Calibration, approach: Approach) -> str:
    corrections = [_CORRECTIONS[each.kind] for each in calibration.corrections.get(approach, ())]
    return ", then ".join([calibration.chosen or calibration.method, *corrections])


def _parameters(calibration: Calibration, approach: Approach) -> dict[str, Any]:
    """A correction can make an image surer, so a recalibration that has one is not homogenizing, whatever its map."""
    described = parameters(calibration.maps[approach])
    return described | {"homogenizing": False} if approach in calibration.corrections else described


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


def _acceptance(row: dict[str, Any]) -> str:
    return f"none; it takes about {row['rows_needed']:,} rows" if row["rows_needed"] else f"{row['share_accepted']:.1%}"


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"
