"""An evaluation in a few sentences that need no knowledge of the field."""

import math

from .results import Decisions, Evaluation, Result

# An ECE up to this multiple of what chance gives on average cannot be told from that of a perfect calibration.
_WITHIN_NOISE = 1.4
# A change in NLL below this share of it does not matter, however surely it is measured.
_SLIGHT_CHANGE = 0.01
_FEW_ROWS = 1000


def findings(evaluation: Evaluation) -> list[str]:
    before, after = evaluation.before_and_after(evaluation.served_setting)
    found = [
        f"The model names the right one of {evaluation.classes:,} classes for {percent(after.mean('accuracy'))} of "
        f"images. This rests on {evaluation.rows:,} labelled images, split at random between fitting and testing.",
        f"{_gap(before, after)} {_gain(before, after, evaluation.splits)}",
        _acceptance(evaluation.decisions),
        _flags(evaluation.decisions),
    ]
    if evaluation.rows < _FEW_ROWS:
        found.append(f"With so few images every figure here is rough. Use {_FEW_ROWS:,} or more if you can.")
    return found


def percent(share: float) -> str:
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def _gap(before: Result, after: Result) -> str:
    def is_noise(result: Result) -> bool:
        return result.mean("ece") <= _WITHIN_NOISE * result.mean("ece_noise")

    first, last, noise = (
        f"{100 * value:.1f}" for value in (before.mean("ece"), after.mean("ece"), after.mean("ece_noise"))
    )
    measured = (
        f"Its stated confidence is {first} percentage points from its real accuracy before calibration, and {last} "
        f"after. Chance alone would show a gap of about {noise} on test sets of this size"
    )
    if is_noise(before) and is_noise(after):
        return f"{measured}, so neither gap is large enough to measure."
    return f"{measured}, so no measurable gap is left." if is_noise(after) else f"{measured}, so some gap is left."


def _gain(before: Result, after: Result, splits: int) -> str:
    """Splits share their rows, so averaging them shrinks the error less than usual (Nadeau and Bengio, 2003)."""
    change = after.mean("nll") - before.mean("nll")
    error = after.mean("nll_change_error") * math.sqrt(1 / splits + 1 / 4)
    losses = f"their log loss (NLL) goes from {before.mean('nll'):.3f} to {after.mean('nll'):.3f}"
    if abs(change) <= max(2 * error, _SLIGHT_CHANGE * before.mean("nll")):
        return f"Calibration makes little difference to the probabilities as a whole: {losses}."
    return f"Calibration makes the probabilities as a whole {'better' if change < 0 else 'worse'}: {losses}."


def _acceptance(decisions: Decisions) -> str:
    asked = next(each for each in decisions.accept if each.max_error == decisions.policy.max_error)
    limit = f"{100 * asked.max_error:g}%"
    if asked.error is not None:
        return (
            f"If at most {limit} of accepted answers may be wrong, {percent(asked.share_accepted)} of images can be "
            f"accepted, and the rest go to review. In the tests, {percent(asked.error)} of the accepted were wrong."
        )
    refusal = f"These images cannot certify that at most {limit} of accepted answers are wrong, so all go to review."
    if looser := next((each for each in decisions.accept if each.share_accepted), None):
        return f"{refusal} Allowing {100 * looser.max_error:g}% would accept {percent(looser.share_accepted)} of them."
    return f"{refusal} It takes more labelled images, or a more accurate model."


def _flags(decisions: Decisions) -> str:
    ordinary = f"{percent(decisions.held_out_flagged)} of ordinary images"
    if not decisions.ood:
        return f"The service flags {ordinary} as unfamiliar. No foreign images were given to test the flag on."
    foreign = _listed([f"{percent(each.scores['novelty'].flagged)} of {name}" for name, each in decisions.ood.items()])
    sentence = f"The service flags {foreign} as unfamiliar, against {ordinary}."
    if bare := [name for name, each in decisions.ood.items() if each.detector == "logits"]:
        sentence += f" For {_listed(bare)} it had only logits; files from `calibserve collect` let it catch more."
    return sentence


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
