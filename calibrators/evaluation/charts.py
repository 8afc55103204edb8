"""An evaluation's charts, each as an SVG file of its own, so that a narrow page can stack them."""

import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ..maps import Shifted
from ..scores import SCORES
from .results import HELD_OUT, Decisions, Result

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLOURS = {
    "none": "#777777",
    "auto": "#D55E00",
    "ts": "#E69F00",
    "sp-1": "#56B4E9",
    "sp-u": "#CC79A7",
    "sp-ts": "#0072B2",
    "spline": "#009E73",
}
_GREY, _BLUE = _COLOURS["none"], _COLOURS["sp-ts"]
_LONGEST_NAME = 24
# A user's name for a set must not be read as TeX. The salt makes the same chart give the same bytes.
_STYLE: Any = {"text.parse_math": False, "svg.hashsalt": "calibserve", "svg.fonttype": "none"}


@mpl.rc_context(_STYLE)
def reliability_chart(results: Sequence[Result]) -> bytes:
    axes = _axes("Confidence against accuracy", "stated confidence", "real accuracy", xlim=(0, 1), ylim=(0, 1))
    axes.plot([0, 1], [0, 1], color="black", linewidth=0.6, label="perfect")
    for result in results:
        points = [(each.confidence, each.accuracy) for each in result.reliability]
        label = "uncalibrated" if result.method == "none" else result.method
        axes.plot(*zip(*points, strict=True), marker=".", label=label, **_line(result))
    axes.legend(frameon=False, fontsize=8)
    return _svg(axes, percent="xy")


@mpl.rc_context(_STYLE)
def acceptance_chart(decisions: Decisions) -> bytes:
    axes = _axes("Error against share accepted", "share of images accepted", "error among them", xlim=(0, 1))
    axes.plot(*zip(*decisions.error_curve, strict=True), color=_GREY, label="most confident first")
    if certified := [each for each in decisions.accept if each.share_accepted]:
        points = [(each.share_accepted, each.max_error) for each in certified]
        axes.plot(*zip(*points, strict=True), "o", color=_BLUE, clip_on=False, label="guaranteed")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, fontsize=8)
    return _svg(axes, percent="xy")


@mpl.rc_context(_STYLE)
def flag_chart(decisions: Decisions) -> bytes:
    axes = _axes("Flagged as unfamiliar", "share of images", "", xlim=(0, 1.18), xticks=(0, 0.5, 1))
    shares = [decisions.held_out_flagged, *(each.scores["novelty"].flagged for each in decisions.ood.values())]
    bars = axes.barh(range(len(shares)), shares, 0.6, color=[_GREY, *[_BLUE] * len(decisions.ood)])
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    axes.set_yticks(range(len(shares)), ["ordinary", *map(_shortened, decisions.ood)])
    axes.invert_yaxis()
    return _svg(axes, percent="x")


@mpl.rc_context(_STYLE)
def map_chart(results: Sequence[Result], logit_range: tuple[float, float]) -> bytes:
    reach = 0.75 * (logit_range[1] - logit_range[0])
    axes = _axes("Map, up to a constant", "logit z", "g(z)", ylim=(-reach, reach))
    for z, g, style in _maps(results, logit_range):
        axes.plot(z, g(z) - g(z.mean().view(1)), **style)
    return _svg(axes)


@mpl.rc_context(_STYLE)
def slope_chart(results: Sequence[Result], logit_range: tuple[float, float]) -> bytes:
    axes = _axes("Slope (homogenizing up to 1)", "logit z", "g′(z)")
    for z, g, style in _maps(results, logit_range):
        axes.plot(z, g.slope(z), **style)
    axes.set_ylim(0, min(axes.get_ylim()[1], 3))
    return _svg(axes)


@mpl.rc_context(_STYLE)
def score_charts(result: Result) -> dict[str, bytes]:
    """A histogram of each score in every set. A single pass has no mutual information, so it gets no chart of that."""
    charts = {}
    for index, score in enumerate(score.replace("_", " ") for score in SCORES):
        by_set = {name: scores[index].numpy() for name, scores in result.scores.items()}
        if top := max(values.max() for values in by_set.values()):
            axes = _axes(f"{score.capitalize()}, under {result.method}", score, "share of rows")
            edges = np.linspace(0, top, 41)
            shapes = [
                axes.stairs(np.histogram(values, edges)[0] / len(values), edges, fill=name == HELD_OUT, alpha=0.8)
                for name, values in by_set.items()
            ]
            axes.legend(shapes, list(map(_shortened, by_set)), frameon=False, fontsize=8)
            charts[score] = _svg(axes, percent="y")
    return charts


def _maps(results: Sequence[Result], logit_range: tuple[float, float]) -> Iterator[tuple[Tensor, Any, dict[str, Any]]]:
    z = torch.linspace(*logit_range, 300, dtype=torch.float64)
    for result in results:
        yield z, result.map.inner if isinstance(result.map, Shifted) else result.map, _line(result)


def _line(result: Result) -> dict[str, Any]:
    method, _, shifted = result.method.partition(" + ")
    return {"color": _COLOURS[method], "linestyle": "--" if shifted else "-", "linewidth": 1.3}


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


def _axes(title: str, xlabel: str, ylabel: str, **limits: Any) -> Axes:
    axes = Figure(figsize=(3.8, 3.3), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel, **limits)
    return axes


def _svg(axes: Axes, percent: str = "") -> bytes:
    """`percent` names the axes, of x and y, that show shares."""
    for name in percent:
        getattr(axes, f"{name}axis").set_major_formatter(lambda share, _: f"{100 * share:g}%")
    file, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The browser draws the text, with its own fonts.
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
