"""Decide whether a new fit may go live."""

from ...calibrators.fitting.holdout import Trial


def judge(trial: Trial, rival: int | None) -> tuple[bool, str]:
    """A fit passes unless, under some approach, it is worse than its rival by more than the noise."""
    name = "no calibration" if rival is None else f"version {rival}"
    worse = {approach: each for approach, each in trial.comparisons.items() if each.is_worse}
    approach = max(worse or trial.comparisons)
    shown = trial.comparisons[approach]
    figures = f"held-out NLL changes by {shown.nll_change:+.4f} ± {shown.noise:.4f} under approach {approach}"
    return not worse, f"{'worse than' if worse else 'no worse than'} {name}: {figures}"
