"""An evaluation as one self-contained HTML page, or as text for a terminal."""

import base64
import textwrap
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from tabulate import tabulate

from . import tables
from .findings import findings
from .results import HELD_OUT, Evaluation


def render_text(evaluation: Evaluation) -> str:
    """The findings come last, so that they are what stays on the screen."""
    shown = tables.summary_table(evaluation), tables.flag_table(evaluation), tables.acceptance_table(evaluation)
    parts = [tabulate(rows, "keys", disable_numparse=True) for rows in shown if rows]
    return "\n\n".join(parts + [textwrap.fill(each, 110) for each in findings(evaluation)])


def render_report(evaluation: Evaluation, title: str) -> str:
    from . import charts  # Matplotlib takes half a second to import.

    pages = Environment(autoescape=True, undefined=StrictUndefined)
    pages.filters["data_url"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return pages.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        title=title,
        evaluation=evaluation,
        findings=findings(evaluation),
        tables=tables,
        charts=charts,
        entropy_sets=evaluation.ood or [HELD_OUT],
    )
