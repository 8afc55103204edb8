"""The images that a command is given: a folder with one folder for each class, or a CSV manifest."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...calibrators.errors import DataError
from ...calibrators.files.table import LABEL_KEYS, Row, read_rows
from ...models.images.folders import class_folder, find_images
from ..errors import SetupError

_LABEL_HEADINGS = (*LABEL_KEYS, "class_name", "label_name", "category")
# A column of paths is recognised from this many rows, so that a few missing files do no harm.
_SAMPLE_ROWS = 50


@dataclass(frozen=True)
class ImageSet:
    source: Path
    files: Sequence[Path]
    names: Sequence[str | None]
    """Each file's class, as its folder or the manifest spells it, or None where they give none."""


def find_image_set(source: Path) -> ImageSet:
    if source.is_dir():
        files = find_images(source)
        if not files:
            raise SetupError(f"there are no images in {source}")
        return ImageSet(source, files, [class_folder(file, source) for file in files])
    if not source.exists():
        raise SetupError(f"there is no folder or manifest {source}")
    try:
        return _read_manifest(source)
    except UnicodeDecodeError:
        raise SetupError(f"{source} is neither a folder nor a CSV manifest saved as UTF-8") from None
    except DataError as error:
        raise SetupError(f"{source}: {error}") from None


def _read_manifest(manifest: Path) -> ImageSet:
    rows = read_rows(manifest.read_text(encoding="utf-8-sig"))
    rows = [Row(line, [cell.strip() for cell in cells]) for line, cells in rows]
    base, paths = _path_column(rows, manifest)
    first = rows[0].cells[paths]
    has_header = not re.search(r"[/\\]|\.\w{3,4}$", first) and not os.path.isfile(base / first)  # noqa: PTH113
    header, rows = (rows[0].cells, rows[1:]) if has_header else (None, rows)
    labels = _label_column(header, rows, paths)
    for column, what in ((paths, "path"), (labels, "label")):
        if column is not None and (empty := [row for row in rows if not row.cells[column]]):
            raise DataError(f"line {empty[0].line} has no {what}; fill it in, or remove the line")
    files = [_path(base, row.cells[paths]) for row in rows]
    # pandas writes class numbers as 3.0 once their column has held a missing value.
    names = [None if labels is None else re.sub(r"^(\d+)\.0+$", r"\1", row.cells[labels]) for row in rows]
    return ImageSet(manifest, files, names)


def _path_column(rows: Sequence[Row], manifest: Path) -> tuple[Path, int]:
    """The column that names files, whatever its heading, and the folder that its paths start from."""
    sample = rows[:: max(1, len(rows) // _SAMPLE_ROWS)]
    for base in (manifest.parent, Path()):
        found = [
            column
            for column in range(len(rows[0].cells))
            if any(os.path.isfile(_path(base, row.cells[column])) for row in sample)  # noqa: PTH113
        ]
        if len(found) > 1:
            raise DataError(f"columns {found[0] + 1} and {found[1] + 1} both name files; keep only the images' column")
        if found:
            return base, found[0]
    raise DataError(
        f"no column names files that exist, in rows such as {[cell[:60] for cell in rows[-1].cells[:3]]}; give each "
        f"image's whole path, or its path from the manifest's folder"
    )


def _label_column(header: Sequence[str] | None, rows: Sequence[Row], paths: int) -> int | None:
    """The column with a usual heading for labels, or else the only other column."""
    others = [each for each in range(len(rows[0].cells)) if each != paths and any(row.cells[each] for row in rows)]
    if header:
        named = [each for each in others if header[each].lower().replace(" ", "_") in _LABEL_HEADINGS]
        others = [each for each in named if header[each].lower() == "label"] or named or others
        others = [each for each in others if header[each]]  # pandas leaves its row numbers without a heading.
    if len(others) > 1:
        described = [header[each] if header else f"column {each + 1}" for each in others[:5]]
        raise DataError(f"any of {described} could be the labels; give just one column the heading `label`")
    return others[0] if others else None


def _path(base: Path, cell: str) -> Path:
    return base / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
