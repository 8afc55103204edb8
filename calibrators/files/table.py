"""Split CSV text into rows, as pandas, NumPy and spreadsheets save it."""

import csv
import io
from collections import Counter
from typing import NamedTuple

from ..errors import DataError

LABEL_KEYS = ("labels", "label", "targets", "target", "y", "y_true", "ground_truth", "true_label", "class")
"""The usual names for the array or column that holds each row's true class."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def read_rows(text: str) -> list[Row]:
    """Rows padded to one width, without blank lines or any title above the table."""
    tail = text[-200_000:].strip().splitlines()[-3:]
    delimiter = next((mark for mark in "\t;" if tail and all(mark in line for line in tail)), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise DataError(f"the file cannot be read as CSV: {error}") from None
    if not rows:
        raise DataError("the file holds only blank lines")
    # A title fills fewer cells than the rows do. A header may fill one fewer, since pandas leaves its index unnamed.
    usual = usual_width(rows)
    rows = rows[next(index for index, row in enumerate(rows) if row.filled >= min(usual, max(2, usual - 1))) :]
    width = max(len(row.cells) for row in rows)
    return [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def usual_width(rows: list[Row]) -> int:
    """How many cells most rows fill."""
    return Counter(row.filled for row in rows).most_common(1)[0][0]
