"""Write the results of `predict` as they come: as a table, as one JSON document, or as CSV."""

import csv
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from ...calibrators.scores import SCORES
from ..inference.answer import Answer, ImageAnswer, RankedClass, to_json

_COLUMNS = (
    *("file", "label", "class_index", "confidence", "decision", "prediction_set", "top"),
    *("flagged", "novelty_percentile", *SCORES, "error"),
)
# What a spreadsheet would run as a formula, and what it would turn into a number or a date.
_FORMULA, _NUMBER = re.compile(r"\s*[=+\-@]|[\t\r]"), re.compile(r"\d[\d\s.,:/%eE+-]*")
_WIDEST_NAME, _LONGEST_SET = 60, 8


class FileResult(NamedTuple):
    """A file's answer, or else why it has none."""

    file: Path
    answer: ImageAnswer | None
    error: str | None

    @property
    def name(self) -> str:
        """Bytes of the file's name that are not UTF-8 are written as escapes."""
        return os.fsencode(self.file).decode(errors="backslashreplace")


def print_json(results: Iterable[FileResult], empty: Answer) -> None:
    """The service's answer, of which `empty` has everything but the predictions."""
    output = sys.stdout.buffer
    output.write(to_json(empty).removesuffix(b"]}"))
    for index, result in enumerate(results):
        fields = vars(result.answer) if result.answer else {"error": result.error}
        output.write(b"," * (index > 0) + to_json({"file": result.name, **fields}))
    output.write(b"]}\n")
    output.flush()


def write_csv(results: Iterable[FileResult], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for result in results:
            # "./" keeps a name as text, and unlike the usual apostrophe it leaves a path that still opens.
            name = f"./{result.name}" if _FORMULA.match(result.name) or _NUMBER.fullmatch(result.name) else result.name
            row = {"file": name, **(_cells(result.answer) if result.answer else {"error": result.error})}
            writer.writerow({column: _as_text(cell) for column, cell in row.items()})


def print_table(results: Iterable[FileResult], name_width: int) -> None:
    width = min(max(name_width, len("image")), _WIDEST_NAME)
    print(f"{'image':{width}}  decision  novelty   entropy  classes; prediction set")
    for result in results:
        name = result.name if result.name.isprintable() else ascii(result.name)
        tqdm.write(f"{name:{width}}  {_table_row(result.answer) if result.answer else f'error: {result.error}'}")


def _cells(answer: ImageAnswer) -> dict[str, Any]:
    return {
        **{name: getattr(answer, name) for name in ("label", "class_index", "confidence", "decision", *SCORES)},
        "prediction_set": " | ".join(each.label for each in answer.prediction_set or ()),
        "top": " | ".join(f"{each.label} {each.probability:.4f}" for each in answer.top),
        "flagged": answer.ood and answer.ood.flagged,
        "novelty_percentile": answer.ood and answer.ood.novelty_percentile,
    }


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _table_row(answer: ImageAnswer) -> str:
    novelty = "no fit"
    if ood := answer.ood:
        percentile = ood.entropy_percentile if ood.novelty_percentile is None else ood.novelty_percentile
        novelty = f"{percentile:.0%}{' OOD' * ood.flagged}"
    classes = ", ".join(f"{each.label} {each.probability:.1%}" for each in answer.top)
    in_set = "" if answer.prediction_set is None else f"; {_braced(answer.prediction_set)}"
    return f"{answer.decision or '-':8}  {novelty:8}  {answer.entropy:7.2f}  {classes}{in_set}"


def _braced(classes: list[RankedClass]) -> str:
    more = f" and {len(classes) - _LONGEST_SET} more" * (len(classes) > _LONGEST_SET)
    return "{" + ", ".join(each.label for each in classes[:_LONGEST_SET]) + more + "}"
