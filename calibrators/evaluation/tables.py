"""An evaluation as rows of text, for the terminal and the report."""

from ..scores import SCORES
from .protocol import HELD_OUT, Evaluation, Result

Row = dict[str, str]


def summary(evaluation: Evaluation) -> list[Row]:
    def row(result: Result) -> Row:
        figures = result.figures[HELD_OUT]
        cells = {
            "NLL": f"{figures['nll'].mean:.4f}",
            "ECE %": f"{100 * figures['ece'].mean:.2f} ± {100 * figures['ece'].sd:.2f}",
        }
        cells["accuracy %"] = f"{100 * figures['accuracy'].mean:.2f}"
        for name in evaluation.ood:
            cells[f"{name} AUROC"] = f"{result.figures[name]['entropy_auroc'].mean:.4f}"
            cells[f"{name} entropy fell %"] = f"{100 * result.figures[name]['entropy_fell'].mean:.1f}"
        return _named(result) | cells

    return [row(result) for result in evaluation.results]


def calibration_table(evaluation: Evaluation) -> list[Row]:
    plain = {"NLL": "nll", "Brier": "brier"}
    shares = {
        "accuracy %": "accuracy",
        "ECE %": "ece",
        "over %": "overconfidence",
        "under %": "underconfidence",
        "MCS %": "mcs",
    }
    return [
        _named(result)
        | {heading: f"{result.figures[HELD_OUT][name].mean:.4f}" for heading, name in plain.items()}
        | {heading: f"{100 * result.figures[HELD_OUT][name].mean:.2f}" for heading, name in shares.items()}
        for result in evaluation.results
    ]


def detection_table(evaluation: Evaluation, ood: str) -> list[Row]:
    return [
        _named(result)
        | {
            f"{score.replace('_', ' ')} {heading}": f"{result.figures[ood][f'{score}_{name}'].mean:.4f}"
            for score in SCORES
            for heading, name in (("AUROC", "auroc"), ("FPR", "fpr95"))
        }
        for result in evaluation.results
    ]


def entropy_table(evaluation: Evaluation, where: str, point: bool) -> list[Row]:
    """The paper's table 1 for the point setting, and its table 3 for the approaches."""
    return [
        _named(result)
        | {
            "mean entropy change": f"{result.figures[where]['entropy_change'].mean:+.3f}",
            "entropy fell %": f"{100 * result.figures[where]['entropy_fell'].mean:.1f}",
            "more homogenous %": f"{100 * result.figures[where]['homogenised'].mean:.1f}",
        }
        for result in evaluation.results
        if result.method != "none" and (result.setting == "point") == point
    ]


def _named(result: Result) -> Row:
    return {"setting": result.setting, "method": result.method}
