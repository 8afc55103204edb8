"""Read a validation set from files without guessing, and write the file that `collect` makes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..errors import DataError
from ..validation_set import UnlabelledSet, ValidationSet
from .arrays import BARE, Entries, open_entries
from .atomic import atomic_write
from .checks import as_label_array, as_logits, as_rows, as_tensor
from .class_columns import class_columns
from .csv import NumberColumns
from .table import LABEL_KEYS

Layout: TypeAlias = Literal["NLC", "LNC", "NCL"]
Source: TypeAlias = str | PathLike[str] | IO[bytes]

LOGIT_KEYS = ("logits", "scores", "predictions", "outputs", "probabilities", "probs", "y_pred")


def read_validation(
    source: Source,
    labels: Source | None = None,
    *,
    layout: Layout | None = None,
    classes: int | None = None,
    class_names: Sequence[str] | None = None,
    max_bytes: int | None = None,
) -> ValidationSet:
    """Read logits and labels from one file or two. `classes` is the model's class count, if it is known.

    A PyTorch file is opened only when it is given by path, because a stream may come from anyone.
    """
    with ExitStack() as stack:
        entries = _open(source, stack, max_bytes)
        label_entries = entries if labels is None else _open(labels, stack, max_bytes)
        if "maps" in entries:
            raise DataError("this is a fitted calibration, not validation logits; upload it to /admin/calibrations")
        if labels is None and BARE in entries:
            raise DataError("the file holds one array; give the labels too, in a second file (--labels FILE)")
        logits = _pick(entries, LOGIT_KEYS, "logits")
        targets = as_label_array(_pick(label_entries, LABEL_KEYS, "labels"))
        array, names = _as_logit_array(logits, targets, class_names or _texts(entries, "classes"), classes)
        classes = classes or (len(names) if names else None)
        layout = _stated_layout(entries, layout) or _settle_layout(array.shape, targets, classes)
        data = ValidationSet.of(_arranged(array, layout, classes), targets, names)
        return replace(data, **_collected(entries))


def read_unlabelled_set(source: Source, like: UnlabelledSet, layout: Layout | None = None) -> UnlabelledSet:
    """Read the outputs for other images, which must come from the same model as `like` and have the same form."""
    with ExitStack() as stack:
        entries = _open(source, stack, None)
        array, _ = _as_logit_array(_pick(entries, LOGIT_KEYS, "logits"), None, like.class_names or (), like.classes)
        collected = _collected(entries)
        layout = _stated_layout(entries, None) or layout
    if layout is None and array.ndim == 3:
        axes = {each: dict(zip(each, array.shape, strict=True)) for each in get_args(Layout)}
        fitting = [each for each, size in axes.items() if (size["L"], size["C"]) == (like.passes, like.classes)]
        layout = _only(fitting or [each for each, size in axes.items() if size["C"] == like.classes], array.shape)
    logits, normalised = as_logits(_arranged(array, layout, like.classes))
    data = UnlabelledSet(logits, normalised=normalised, **collected)
    data.check_comparable(like)
    return data


def write_collected(path: Path, data: UnlabelledSet) -> None:
    """Write an `.npz` that states its own axis order, classes and model. It appears whole or not at all."""
    named = {"layout": "NLC", **vars(data.to("cpu"))}
    named["classes"] = named.pop("class_names")
    del named["normalised"]  # The reader sees this in the logits themselves.
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in named.items() if value is not None}
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def _as_logit_array(
    logits: Any, labels: NDArray[Any] | None, names: Sequence[str], classes: int | None
) -> tuple[Tensor, Sequence[str]]:
    """The logits as one array, and the class names, which a CSV file's headings may supply."""
    if isinstance(logits, NumberColumns):
        columns, names = class_columns(logits, labels, names, classes or len(names) or None)
        logits = np.stack([column.values for column in columns], axis=1)
    return as_tensor(logits, "logits"), names


def _collected(entries: Entries) -> dict[str, Any]:
    """What `collect` saves beside the logits, under the names of `UnlabelledSet`'s fields.

    People save `features` and `files` of their own too, so those two are read only beside `early_features`.
    """
    found: dict[str, Any] = {name: _text(entries, name) for name in ("fingerprint", "dropout_digest")}
    if "dropout_off" in entries:
        found["dropout_off"] = as_rows(entries["dropout_off"](), "dropout_off")
    if "early_features" in entries:
        count = as_tensor(entries["early_features"](), "early_features")
        if count.numel() != 1 or count.frac() != 0:
            raise DataError("early_features must be one whole number")
        found["files"] = tuple(_texts(entries, "files")) or None
        if "features" in entries:
            found |= {"features": as_rows(entries["features"](), "features"), "early_features": int(count)}
    return found


def _open(source: Source, stack: ExitStack, max_bytes: int | None) -> Entries:
    if isinstance(source, str | PathLike):
        return open_entries(stack.enter_context(Path(source).open("rb")), max_bytes=max_bytes, torch_files=True)
    return open_entries(source, max_bytes=max_bytes)


def _pick(entries: Entries, keys: Sequence[str], what: str) -> Any:
    """The entry called `what`, or else the only one with any of the usual names."""
    found = [name for name in entries if name.lower() == what] or [n for n in entries if n.lower() in (*keys, BARE)]
    if len(found) > 1:
        raise DataError(f"both {found[0]!r} and {found[1]!r} could be the {what}; name one of them {what!r}")
    if not found:
        if what == "logits" and list(entries) == ["labels"]:
            raise DataError(
                "the file has no logits, as it holds no table of numbers; if it lists images, collect their logits"
            )
        held = ", ".join(name[:40] for name in list(entries)[:8]) or "nothing that we can use"
        raise DataError(f"the file has no {what}: it holds {held}; use one of the names {', '.join(keys)}")
    return entries[found[0]]()


def _texts(entries: Entries, key: str) -> list[str]:
    value = entries[key]() if key in entries else []
    values = value.tolist() if isinstance(value, np.ndarray) else value
    values = values if isinstance(values, list) else [values]
    return values if all(isinstance(each, str) for each in values) else []


def _text(entries: Entries, key: str) -> str | None:
    return next(iter(_texts(entries, key)), None)


def _stated_layout(entries: Entries, asked: Layout | None) -> Layout | None:
    stated = _text(entries, "layout")
    if stated is not None and asked not in (None, stated):
        raise DataError(f"the file states its own axis order, {stated[:10]}, so do not choose the layout {asked}")
    layouts: dict[str, Layout] = {each: each for each in get_args(Layout)}
    if (chosen := stated or asked) is not None and chosen not in layouts:
        raise DataError(f"unknown layout {chosen[:10]!r}; use NLC, LNC or NCL")
    return None if chosen is None else layouts[chosen]


def _settle_layout(shape: Sequence[int], labels: NDArray[Any], classes: int | None) -> Layout | None:
    if len(shape) != 3:
        return None
    widths = {each: shape[each.index("C")] for each in get_args(Layout) if shape[each.index("N")] == len(labels)}
    if not widths:
        raise DataError(f"there are {len(labels)} labels, and logits shaped {list(shape)} have no such count of rows")
    if classes is None:
        # Prefer an axis with exactly as many classes as the labels use, and then any axis with enough.
        needed = len(set(labels.tolist())) if labels.dtype.kind == "U" else labels.max() + 1
        fitting = [each for each in widths if widths[each] == needed] or [e for e in widths if widths[e] >= needed - 1]
    else:
        fitting = [each for each in widths if widths[each] == classes]
    # If no order fits, take any one: the caller then reports that the class count is wrong.
    return _only(fitting or list(widths)[:1], shape)


def _only(layouts: Sequence[Layout], shape: Sequence[int]) -> Layout:
    if len(layouts) > 1:
        raise DataError(
            f"logits shaped {list(shape)} could be {' or '.join(layouts)} (N rows, L passes, C classes); choose the "
            f"layout (the axis order) yourself"
        )
    return layouts[0] if layouts else "NLC"


def _arranged(array: Tensor, layout: Layout | None, classes: int | None) -> Tensor:
    shape = list(array.shape)
    if layout and array.ndim == 3:
        array = array.permute([layout.index(axis) for axis in "NLC"])
    if classes and array.ndim in (2, 3) and array.shape[-1] != classes:
        raise DataError(f"logits shaped {shape} have {array.shape[-1]} classes, and the model has {classes}")
    return array
