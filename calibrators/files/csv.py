"""Single-pass logits in CSV, as pandas, NumPy and spreadsheets save them: one row an image, one column a class."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError

LABEL_KEYS = ("labels", "label", "targets", "target", "y", "y_true", "ground_truth", "true_label", "class")
_INDEX_NAME = re.compile(r"|unnamed: ?\d+|index|id|row", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(\d{1,9})")


class _Column(NamedTuple):
    name: str
    cells: tuple[str, ...]
    numbers: NDArray[np.float64] | None

    @property
    def is_fractional(self) -> bool:
        return self.numbers is not None and bool((self.numbers != np.floor(self.numbers)).any())

    @property
    def is_row_number(self) -> bool:
        return self.numbers is not None and not self.is_fractional and len(set(self.cells)) == len(self.cells)

    @property
    def values(self) -> NDArray[Any]:
        return np.array(self.cells) if self.numbers is None else self.numbers


def read_csv(text: str) -> dict[str, Any]:
    """`logits`, `labels` where a column holds them, and `columns`, the logits' headings, where there are any."""
    lines, rows = _table(text)
    header = [cell.strip() for cell in rows[0]]
    has_header = _is_header(header)
    if len(rows) == has_header:
        raise DataError("the file is not .npz, .npy, safetensors or JSON, and as CSV it has no rows of logits")
    names = header if has_header else [f"column {number + 1}" for number in range(len(header))]
    columns = [
        _column(name, cells, lines[has_header:])
        for name, cells in zip(names, zip(*rows[has_header:], strict=True), strict=True)
        if any(cells)
    ]
    labels = [column for column in columns if column.name.lower() in LABEL_KEYS]
    if not labels and (len(columns) == 1 or not has_header):
        labels = [column for column in columns if not column.is_fractional and not _is_identifier(column, columns)]
    if len(labels) > 1:
        raise DataError(f"both {labels[0].name!r} and {labels[1].name!r} could be the labels; name only one `label`")
    content: dict[str, Any] = {"labels": labels[0].values} if labels else {}
    rest = [column for column in columns if not (labels and column is labels[0])]
    if logits := _logit_columns(rest, has_header):
        content["logits"] = np.stack([column.values for column in logits], axis=1)
        content["columns"] = [column.name for column in logits] if has_header else []
    return content


def _table(text: str) -> tuple[list[int], list[list[str]]]:
    """Rows of one width with their line numbers, less blank lines and any title above the table."""
    tail = text[-200_000:].strip().splitlines()[-3:]
    delimiter = next((mark for mark in "\t;" if tail and all(mark in line for line in tail)), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        numbered = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise DataError(f"the file is not .npz, .npy, safetensors or JSON, and not CSV: {error}") from None
    if not numbered:
        raise DataError("the file holds only blank lines")
    filled = [len(row) - row.count("") for _, row in numbered]
    usual = Counter(filled).most_common(1)[0][0]
    first = next(index for index, count in enumerate(filled) if count >= min(usual, max(2, usual - 1)))
    numbered = numbered[first:]
    width = max(len(row) for _, row in numbered)
    for (line, row), count in zip(numbered[1:], filled[first + 1 :], strict=True):
        if count != usual:
            raise DataError(f"CSV line {line} has {count} values where the others have {usual}: {row[0][:40]!r}…")
    return [line for line, _ in numbered], [row + [""] * (width - len(row)) for _, row in numbered]


def _is_header(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if _parse([cell]) is not None]
    if len(cells) == 1:
        return cells[0].lower() in LABEL_KEYS
    # pandas heads unnamed columns 0, 1, 2 …
    counted = len(numbers) > 1 and all(cell.isdecimal() for cell in numbers)
    return len(numbers) <= 1 or counted or any(cell.lower() in LABEL_KEYS for cell in cells)


def _column(name: str, cells: tuple[str, ...], lines: Sequence[int]) -> _Column:
    numbers = _parse(cells)
    if numbers is None and name.lower() not in LABEL_KEYS:
        broken = [index for index, cell in enumerate(cells) if _parse([cell]) is None]
        if len(broken) < len(cells) / 2:
            raise DataError(f"CSV line {lines[broken[0]]}, {name[:40]!r}: {cells[broken[0]][:40]!r} is not a number")
    return _Column(name, cells, numbers)


def _parse(cells: Sequence[str]) -> NDArray[np.float64] | None:
    try:
        return np.array([float(cell.replace(",", ".").replace("−", "-")) for cell in cells])
    except ValueError:
        return None


def _is_identifier(column: _Column, columns: Sequence[_Column]) -> bool:
    """Row numbers and file names never repeat; labels do."""
    return len(columns) > 1 and len(set(column.cells)) == len(column.cells)


def _logit_columns(columns: Sequence[_Column], has_header: bool) -> list[_Column]:
    numeric = [each for each in columns if each.numbers is not None and not _INDEX_NAME.fullmatch(each.name)]
    if has_header:
        # Headings such as logit_0, logit_1 … say both which columns are classes and what order they are in.
        series: dict[str, list[tuple[int, _Column]]] = {}
        for column in numeric:
            if match := _NUMBERED.fullmatch(column.name):
                series.setdefault(match[1], []).append((int(match[2]), column))
        runs = {stem: sorted(run, key=lambda each: each[0]) for stem, run in series.items() if len(run) > 1}
        runs = {stem: run for stem, run in runs.items() if run[-1][0] - run[0][0] == len(run) - 1}
        if len(runs) > 1:
            raise DataError(f"the CSV has several series of columns, {list(runs)[:3]}; keep only the logits")
        if runs:
            return [column for _, column in runs.popitem()[1]]
    numeric = [column for column in numeric if not column.is_row_number]
    if whole := [column.name for column in numeric if not column.is_fractional]:
        raise DataError(f"CSV column {whole[0][:40]!r} holds whole numbers, not logits; name it `label`, or remove it")
    return numeric
