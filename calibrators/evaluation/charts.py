"""An evaluation's charts, as SVG."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.figure import Figure

from ..maps import Shifted
from ..scores import SCORES
from .protocol import HELD_OUT, Result

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLOURS = {
    "none": "#777777",
    "ts": "#E69F00",
    "sp-1": "#56B4E9",
    "sp-u": "#CC79A7",
    "sp-ts": "#0072B2",
    "spline": "#009E73",
}


def calibration_chart(results: Sequence[Result], logit_range: tuple[float, float]) -> bytes:
    """For one setting: reliability before and after, the fitted maps, and their slopes."""
    figure, (reliability, maps, slopes) = _panels()
    z = torch.linspace(*logit_range, 300, dtype=torch.float64)
    reliability.plot([0, 1], [0, 1], color="black", linewidth=0.6)
    for result in results:
        method, _, shifted = result.method.partition(" + ")
        style = {"color": _COLOURS[method], "linestyle": "--" if shifted else "-", "linewidth": 1.3}
        points = [(each.confidence, each.accuracy) for each in result.reliability]
        reliability.plot(*zip(*points, strict=True), marker=".", label=result.method, **style)
        g = result.map.inner if isinstance(result.map, Shifted) else result.map
        maps.plot(z, g(z) - g(z.mean().view(1)), **style)
        slopes.plot(z, g.slope(z), **style)
    reliability.set(title="Reliability", xlabel="confidence", ylabel="accuracy", xlim=(0, 1), ylim=(0, 1))
    reliability.legend(frameon=False, fontsize=8)
    reach = logit_range[1] - logit_range[0]
    maps.set(title="Map, up to a constant", xlabel="logit z", ylabel="g(z)", ylim=(-0.75 * reach, 0.75 * reach))
    slopes.set(
        title="Slope (homogenizing up to 1)", xlabel="logit z", ylabel="g′(z)", ylim=(0, min(slopes.get_ylim()[1], 3))
    )
    return _svg(figure)


def score_chart(result: Result) -> bytes:
    """Each score in and out of distribution."""
    figure, panels = _panels()
    for index, (score, panel) in enumerate(zip(SCORES, panels, strict=True)):
        edges = np.linspace(0, max(1e-9, *(scores[index].max().item() for scores in result.scores.values())), 41)
        shapes = [
            panel.stairs(
                np.histogram(scores[index], edges)[0] / scores.shape[1], edges, fill=name == HELD_OUT, alpha=0.8
            )
            for name, scores in result.scores.items()
        ]
        panel.set(title=score.replace("_", " ").capitalize(), ylabel="share of rows")
    for text, name in zip(
        panel.legend(shapes, ["."] * len(shapes), frameon=False).get_texts(), result.scores, strict=True
    ):
        text.set(text=name, parse_math=False)  # A user's name is neither TeX nor, with a leading _, hidden.
    return _svg(figure)


def _panels() -> tuple[Figure, Any]:
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    panels = figure.subplots(1, 3)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "calibserve"}):
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
