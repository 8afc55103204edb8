"""An evaluation as one self-contained HTML page."""

import base64
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from . import tables
from .charts import calibration_chart, score_chart
from .protocol import HELD_OUT, Evaluation


def render_report(evaluation: Evaluation, title: str) -> str:
    settings = []
    for name in dict.fromkeys(result.setting for result in evaluation.results):
        results = [result for result in evaluation.results if result.setting == name]
        shown = next((result for result in results if result.method == "sp-ts"), results[-1])
        charts = calibration_chart(results, evaluation.logit_range), score_chart(shown)
        settings.append((name, shown.method, *(base64.b64encode(chart).decode() for chart in charts)))
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True, undefined=StrictUndefined).from_string(template)
    return page.render(
        title=title, evaluation=evaluation, settings=settings, tables=tables, sets=evaluation.ood or [HELD_OUT]
    )
