"""The HTTP service, the command line, and the `Predictor` that both of them call."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .inference.predictor import Predictor

__all__ = ["VERSION", "Predictor"]

VERSION = "0.2.0"


def __getattr__(name: str) -> Any:
    """Import the predictor on first use, so that `calibserve --help` does not wait for torch."""
    if name != "Predictor":
        raise AttributeError(name)
    from .inference.predictor import Predictor

    return Predictor
