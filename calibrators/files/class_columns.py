"""Decide which of a CSV file's columns of numbers are classes, and refuse where that would be a guess."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ..class_names import find_classes
from ..errors import DataError
from .csv import Column, NumberColumns

_NUMBERED = re.compile(r"(.*?)(\d{1,9})")
# As in logit_cat or "p cat".
_PREFIXED = re.compile(r"([^_ .:]*[_ .:]+)(.+)")


def class_columns(
    table: NumberColumns, labels: NDArray[Any] | None, names: Sequence[str], classes: int | None
) -> tuple[list[Column], Sequence[str]]:
    """The columns that are classes, in class order, and the classes' names if they are known.

    `names` and `classes` are the model's class names and class count, where the caller knows them.
    """
    series = _numbered_series(table.columns) if table.have_headings else []
    if table.have_headings and names and (columns := _named(table.columns, names)):
        return columns, names
    if table.have_headings and not names and labels is not None and labels.dtype.kind == "U":
        return _named_by_labels(table.columns, sorted({label.strip() for label in labels.tolist()}), series)

    # Whole numbers that never repeat are row numbers.
    columns = [each for each in table.columns if each.is_fractional or not each.never_repeats]
    # Without a model, the labels show how many classes there are at least.
    needed = classes or (int(labels.max().clip(0, 1e9)) + 1 if labels is not None and _are_numbers(labels) else None)
    others = [each for each in columns if each.is_fractional and each.name not in {one.name for one in series}]
    if series and (not others or len(series) >= (needed or 0)):
        return series, names
    if whole := [column.name for column in columns if not column.is_fractional]:
        raise DataError(f"CSV column {whole[0][:40]!r} holds whole numbers, not logits; name it `label`, or remove it")
    if not columns:
        raise DataError("no column of the CSV holds logits")
    if needed and len(columns) > needed:
        why = f"the model has {needed} classes" if classes else f"the labels reach only class {needed - 1}"
        raise _doubt(columns[needed:], f"there are {len(columns)} columns of numbers, and {why}")
    places = find_classes([column.name for column in columns], names)
    if None in places and any(place not in (None, index) for index, place in enumerate(places)):
        raise _doubt([columns[places.index(None)]], "other headings are names of classes, and this one is not")
    return columns, names


def _named(columns: Sequence[Column], names: Sequence[str]) -> list[Column] | None:
    """A column for each name, if the headings give one. They may all have one prefix, as logit_cat and logit_dog do."""
    counted = [str(index) for index in range(len(names))]
    if [column.name for column in columns if column.name in counted] == counted:
        return None  # pandas heads columns 0, 1, 2 … by position, even if the classes have numbers for names.
    for group in _by_prefix(columns):
        places = find_classes(names, list(group))
        if len({place for place in places if place is not None}) == len(names):
            return [list(group.values())[place] for place in places if place is not None]
    return None


def _named_by_labels(
    columns: Sequence[Column], labels: Sequence[str], series: Sequence[Column]
) -> tuple[list[Column], Sequence[str]]:
    """The labels are names, and nothing else says what the classes are."""
    matches = [(group, find_classes(labels, list(group))) for group in _by_prefix(columns)]
    group, places = min(matches, key=lambda match: match[1].count(None), default=({}, []))
    headings = list(group)
    if not (certain := {group[headings[place]].name for place in places if place is not None}):
        return list(series or columns), []
    if None in places:
        raise DataError(f"label {labels[places.index(None)][:80]!r} heads no column of the CSV, as other labels do")
    if certain & (numbered := {column.name for column in series}):
        certain |= numbered
    if unsure := [each for each in group.values() if each.name not in certain and each.is_fractional]:
        raise _doubt(unsure, "no row has it as its label")
    chosen = {name: column for name, column in group.items() if column.name in certain}
    return list(chosen.values()), list(chosen)


def _by_prefix(columns: Sequence[Column]) -> list[dict[str, Column]]:
    """All the columns by heading, and then each group with a prefix in common by the rest of the heading."""
    groups: dict[str, dict[str, Column]] = defaultdict(dict)
    for column in columns:
        if column.name in groups[""]:
            return []
        groups[""][column.name] = column
        if match := _PREFIXED.fullmatch(column.name):
            groups[match[1]][match[2]] = column
    return list(groups.values())


def _numbered_series(columns: Sequence[Column]) -> list[Column]:
    """Headings such as logit_0, logit_1 … say both which columns belong together and what order they are in."""
    stems: dict[str, list[tuple[int, Column]]] = defaultdict(list)
    for column in columns:
        if match := _NUMBERED.fullmatch(column.name):
            stems[match[1]].append((int(match[2]), column))
    runs = {stem: sorted(run, key=lambda each: each[0]) for stem, run in stems.items() if len(run) > 1}
    runs = {stem: run for stem, run in runs.items() if run[-1][0] - run[0][0] == len(run) - 1}
    if len(runs) > 1:
        raise DataError(f"the CSV has several series of columns, {list(runs)[:3]}; keep only the logits")
    return [column for run in runs.values() for _, column in run]


def _are_numbers(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind != "U" and bool((labels == labels).all())  # NaN is unequal to itself.


def _doubt(columns: Sequence[Column], why: str) -> DataError:
    return DataError(
        f"CSV column {columns[0].name[:40]!r} may or may not be a class: {why}. Remove the columns that are not "
        f"classes, or say which are by heading them logit_0, logit_1 and so on, or with --class-names"
    )
