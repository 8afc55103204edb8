"""Check the file that a command is to write."""

import os
from pathlib import Path

from ..errors import SetupError


def check_writable(output: Path | None, *inputs: Path | None) -> None:
    """Fail before the long work rather than after it."""
    if output is None:
        return
    existing = output if output.exists() else output.parent
    if output.is_dir() or not output.parent.is_dir() or not os.access(existing, os.W_OK):
        raise SetupError(f"cannot write {output}: give a file name in a folder that exists")
    if any(each and each.resolve() == output.resolve() for each in inputs):
        raise SetupError(f"{output} is an input; write to another file")
