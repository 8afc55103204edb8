"""What a user can get wrong about logits, labels or a saved calibration."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


class DataError(Exception):
    """The data cannot be used as given. The message names the cause and the remedy."""


class TooLargeError(DataError):
    """The data are past a stated limit."""


def describe_problems(problems: Sequence[Mapping[str, Any]], name: Callable[[str], str] = str) -> str:
    """Pydantic's first few complaints on one line. `name` turns a field's dotted path into what the user calls it."""

    def describe(problem: Mapping[str, Any]) -> str:
        path = ".".join(map(str, problem["loc"]))[:100]
        return f"{name(path)}: {problem['msg']}" if path else str(problem["msg"])

    return "; ".join(map(describe, problems[:5]))
