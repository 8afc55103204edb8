"""The files that commands are given."""

import os
from argparse import Namespace
from pathlib import Path

from ...calibrators import ValidationSet, read_validation
from ...models.hardware import choose_device
from ...models.loading.card import read_labels
from ..errors import SetupError


def validation_set(args: Namespace) -> ValidationSet:
    names = read_labels(args.class_names) if args.class_names else None
    return read_validation(args.file, args.labels, layout=args.layout, class_names=names).to(choose_device(args.device))


def check_writable(output: Path | None, *inputs: Path | None) -> None:
    """Fail before the long work rather than after it."""
    if output is None:
        return
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise SetupError(f"cannot write {output}: give a file name in a folder that exists")
    if any(each and each.resolve() == output.resolve() for each in inputs):
        raise SetupError(f"{output} is an input; write to another file")
