from .datasets import load_sets
from .outputs import check_writable

__all__ = ["check_writable", "validation_set"]


def validation_set(args):  # type: ignore[no-untyped-def]
    return load_sets(args, {})[0]
