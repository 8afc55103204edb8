"""Read single-pass logits from CSV, with one row for each image and one column for each class."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from .table import LABEL_KEYS, read_rows, usual_width

_INDEX_NAME = re.compile(r"|unnamed: ?\d+|index|id|row", re.IGNORECASE)


class Column(NamedTuple):
    name: str
    cells: tuple[str, ...]
    numbers: NDArray[np.float64] | None

    @property
    def is_fractional(self) -> bool:
        return self.numbers is not None and bool((self.numbers != np.floor(self.numbers)).any())

    @property
    def never_repeats(self) -> bool:
        """True of row numbers and file names, and not of labels."""
        return len(set(self.cells)) == len(self.cells)

    @property
    def values(self) -> NDArray[Any]:
        return np.array(self.cells) if self.numbers is None else self.numbers


class NumberColumns(NamedTuple):
    """The columns that could be logits. Which of them are is decided once the labels and classes are known."""

    columns: list[Column]
    have_headings: bool


def read_csv(text: str) -> dict[str, Any]:
    """`labels`, if a column holds them, and `logits` as `NumberColumns`, if any other column holds numbers."""
    rows = read_rows(text)
    usual = usual_width(rows)
    if odd := next((row for row in rows[1:] if row.filled != usual), None):
        raise DataError(
            f"CSV line {odd.line} has {odd.filled} values where the others have {usual}: {odd.cells[0][:40]!r}…"
        )
    header = [cell.strip() for cell in rows[0].cells]
    has_header = _is_header(header)
    if not (body := rows[has_header:]):
        raise DataError("the file is not .npz, .npy, safetensors or JSON, and as CSV it has no rows of logits")
    names = header if has_header else [f"column {number + 1}" for number in range(len(header))]
    lines = [row.line for row in body]
    columns = [
        _column(name, cells, lines)
        for name, cells in zip(names, zip(*(row.cells for row in body), strict=True), strict=True)
        if any(cells)
    ]
    labels = _label_column(columns, has_header)
    content: dict[str, Any] = {"labels": labels.values} if labels else {}
    numeric = [each for each in columns if each is not labels and each.numbers is not None]
    if numeric := [each for each in numeric if not _INDEX_NAME.fullmatch(each.name)]:
        content["logits"] = NumberColumns(numeric, has_header)
    return content


def _is_header(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if _parse([cell]) is not None]
    if len(cells) == 1:
        return cells[0].lower() in LABEL_KEYS
    # pandas heads unnamed columns 0, 1, 2 …
    counted = len(numbers) > 1 and all(cell.isdecimal() for cell in numbers)
    return len(numbers) <= 1 or counted or any(cell.lower() in LABEL_KEYS for cell in cells)


def _label_column(columns: Sequence[Column], has_header: bool) -> Column | None:
    found = [column for column in columns if column.name.lower() in LABEL_KEYS]
    if not found and (len(columns) == 1 or not has_header):
        found = [each for each in columns if not each.is_fractional and (len(columns) == 1 or not each.never_repeats)]
    if len(found) > 1:
        raise DataError(f"both {found[0].name!r} and {found[1].name!r} could be the labels; name only one `label`")
    return found[0] if found else None


def _column(name: str, cells: tuple[str, ...], lines: Sequence[int]) -> Column:
    numbers = _parse(cells)
    if numbers is None and name.lower() not in LABEL_KEYS:
        broken = [index for index, cell in enumerate(cells) if _parse([cell]) is None]
        if len(broken) < len(cells) / 2:
            raise DataError(f"CSV line {lines[broken[0]]}, {name[:40]!r}: {cells[broken[0]][:40]!r} is not a number")
    return Column(name, cells, numbers)


def _parse(cells: Sequence[str]) -> NDArray[np.float64] | None:
    try:
        return np.array([_number(cell.replace(",", ".").replace("−", "-").strip()) for cell in cells])
    except ValueError:
        return None


def _number(cell: str) -> float:
    return float(cell[:-1]) / 100 if cell.endswith("%") else float(cell)
