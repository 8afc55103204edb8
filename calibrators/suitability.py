"""Which logits suit which fit: by their shape, and by whether a softmax has removed each row's offset."""

from collections.abc import Iterable

from .approaches import Approach
from .errors import DataError
from .validation_set import ValidationSet


def allowed_approaches(data: ValidationSet, method: str, asked: Iterable[int] | None) -> list[Approach]:
    """Those of the approaches asked for, or of all three, under which a fit to these data holds for the model."""
    wanted = set(Approach if asked is None else asked)
    if not wanted or not wanted <= set(Approach):
        raise DataError("approaches must be some of 1, 2 and 3")
    allowed = [
        each for each in Approach if each in wanted and (not data.lost_offsets or is_shift_invariant(method, each))
    ]
    if not allowed:
        raise DataError(
            f"these are probabilities or their logarithms, and {method} under approaches 1 and 2 needs the raw logits; "
            f"use approach 3 or method ts, or save the logits from before the softmax"
        )
    return allowed


def is_shift_invariant(method: str, approach: Approach) -> bool:
    """Whether adding a constant to a row of logits leaves its probabilities as they were."""
    return method in ("none", "ts") or approach is Approach.EQUIVALENT_LOGIT


def check_shape(passes: int, classes: int, its_passes: int | None, its_classes: int | None, owner: str) -> None:
    """Refuse another number of classes, or one pass in place of several. Averaging softens the probabilities."""
    if its_classes not in (None, classes):
        raise DataError(f"these logits have {classes} classes, and {owner} has {its_classes}")
    if its_passes is not None and (passes > 1) != (its_passes > 1):
        raise DataError(
            f"these logits have {passes} {'pass' if passes == 1 else 'passes'} a row, and {owner} is for {its_passes}; "
            f"a map for a single pass is wrong for an average of passes, and the reverse. Make matching logits with "
            f"`calibserve collect`; `--no-dropout` makes it, and the service, run a single pass"
        )
