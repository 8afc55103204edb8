"""An evaluation as rows of text, for the terminal and the report."""

from typing import TypeAlias

from ..scores import SCORES
from .results import DROPOUT_OFF, HELD_OUT, POINT, Evaluation, Result

Row: TypeAlias = dict[str, str]


def acceptance_table(evaluation: Evaluation) -> list[Row]:
    return [
        {
            "error allowed %": f"{100 * each.max_error:g}",
            "share accepted %": f"{100 * each.share_accepted:.1f}",
            "error among them %": "–" if each.error is None else f"{100 * each.error:.1f}",
        }
        for each in evaluation.decisions.accept
    ]


def set_table(evaluation: Evaluation) -> list[Row]:
    return [
        {
            "coverage asked %": f"{100 * each.coverage:g}",
            "mean set size": f"{each.mean_size:.2f}",
            "true class in the set %": f"{100 * each.covered:.1f}",
        }
        for each in evaluation.decisions.sets
    ]


def flag_table(evaluation: Evaluation) -> list[Row]:
    return [
        {
            "set": name,
            "score": f"novelty, from {foreign.detector}" if score == "novelty" else score.replace("_", " "),
            "flagged %": f"{100 * each.flagged:.1f}",
            "ordinary flagged %": f"{100 * each.held_out_flagged:.1f}",
            "AUROC": f"{each.auroc:.4f}",
            "FPR": f"{each.fpr95:.4f}",
        }
        for name, foreign in evaluation.decisions.ood.items()
        for score, each in foreign.scores.items()
    ]


def averaging_table(evaluation: Evaluation) -> list[Row]:
    """The network run in each way, with and without calibration."""
    settings = [each for each in (DROPOUT_OFF, POINT, "approach 3") if each in evaluation.settings]
    results = [result for setting in settings for result in evaluation.before_and_after(setting)]
    return [_main_figures(evaluation, result) for result in results]


def summary_table(evaluation: Evaluation) -> list[Row]:
    def row(result: Result) -> Row:
        cells = _main_figures(evaluation, result)
        for name in evaluation.ood:
            has_set = name in result.figures
            cells[f"{name} entropy AUROC"] = f"{result.mean('entropy_auroc', name):.4f}" if has_set else "–"
            cells[f"{name} entropy fell %"] = f"{100 * result.mean('entropy_fell', name):.1f}" if has_set else "–"
        return cells

    return list(map(row, evaluation.results))


def calibration_table(evaluation: Evaluation) -> list[Row]:
    plain = {"NLL": "nll", "Brier": "brier"}
    shares = {
        "accuracy %": "accuracy",
        "ECE %": "ece",
        "ECE by chance %": "ece_noise",
        "over %": "overconfidence",
        "under %": "underconfidence",
        "MCS %": "mcs",
    }
    return [
        _named(evaluation, result)
        | {heading: f"{result.mean(name):.4f}" for heading, name in plain.items()}
        | {heading: f"{100 * result.mean(name):.2f}" for heading, name in shares.items()}
        for result in evaluation.results
    ]


def detection_table(evaluation: Evaluation, ood: str) -> list[Row]:
    return [
        _named(evaluation, result)
        | {
            f"{score.replace('_', ' ')} {heading}": f"{result.mean(f'{score}_{name}', ood):.4f}"
            for score in SCORES
            for heading, name in (("AUROC", "auroc"), ("FPR", "fpr95"))
        }
        for result in evaluation.results
        if ood in result.figures
    ]


def entropy_table(evaluation: Evaluation, where: str, single_pass: bool) -> list[Row]:
    """The paper's table 1 for the settings with a single pass, and its table 3 for the approaches."""
    return [
        _named(evaluation, result)
        | {
            "mean entropy change": f"{result.mean('entropy_change', where):+.3f}",
            "entropy fell %": f"{100 * result.mean('entropy_fell', where):.1f}",
            "more homogenous %": f"{100 * result.mean('homogenised', where):.1f}",
        }
        for result in evaluation.results
        if result.method != "none" and where in result.figures
        if (result.setting in (POINT, DROPOUT_OFF)) == single_pass
    ]


def setting_label(evaluation: Evaluation, setting: str) -> str:
    """Where there are several passes, the point setting is one of them, and so is not the network as usually run."""
    return f"{POINT} (one pass, dropout on)" if setting == POINT and evaluation.passes > 1 else setting


def _main_figures(evaluation: Evaluation, result: Result) -> Row:
    ece = result.figures[HELD_OUT]["ece"]
    return _named(evaluation, result) | {
        "NLL": f"{result.mean('nll'):.4f}",
        "ECE %": f"{100 * ece.mean:.2f}" + (f" ± {100 * ece.sd:.2f}" if evaluation.splits > 1 else ""),
        "ECE by chance %": f"{100 * result.mean('ece_noise'):.2f}",
        "accuracy %": f"{100 * result.mean('accuracy'):.2f}",
    }


def _named(evaluation: Evaluation, result: Result) -> Row:
    return {"setting": setting_label(evaluation, result.setting), "method": result.method}
