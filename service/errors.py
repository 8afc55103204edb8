"""What can go wrong in the service. Each message names the cause and the remedy; `http/errors.py` gives the status."""

from ..calibrators.errors import DataError
from ..models.errors import ImageError, ModelError


class ServiceError(Exception):
    """An expected failure, whose message is written for the user."""


class SetupError(ServiceError):
    """A command cannot run as it was asked to."""


class StoreError(ServiceError):
    """The store cannot be reached or used."""


class UnknownVersionError(ServiceError):
    """The store has no calibration version of that number."""


class ConflictError(ServiceError):
    """The service's present state does not allow the action."""


class NoModelError(ServiceError):
    def __init__(self) -> None:
        super().__init__("images need a model, and --model is none; send logits to a server's /v1/recalibrate instead")


class OverloadedError(ServiceError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the service is overloaded: {cause}; retry shortly, or add replicas")


class ModelFailureError(ServiceError):
    """The model gave no usable output for a valid image. That is not the caller's fault."""


class WorkerStoppedError(ServiceError):
    def __init__(self) -> None:
        super().__init__("the model's worker has stopped, and this replica needs a restart; retry on another")


USER_ERRORS: tuple[type[Exception], ...] = (ServiceError, DataError, ImageError, ModelError)
