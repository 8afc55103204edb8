"""What the service refuses, and the HTTP status of every error that is not our own bug."""

from ..calibrators.errors import DataError, TooLargeError
from ..models.errors import ImageError, ModelError, OversizedImageError, UnsupportedImageError


class RefusalError(Exception):
    """A request that we will not serve. The message names the cause and the remedy."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class OverloadedError(RefusalError):
    def __init__(self, what: str) -> None:
        super().__init__(503, f"the service is overloaded: {what}; retry shortly, or add replicas")


class StoreError(Exception):
    """The calibration store cannot be used."""


class SetupError(Exception):
    """A command cannot run as it was asked to."""


_STATUSES: dict[type[Exception], int] = {
    TooLargeError: 413,
    OversizedImageError: 413,
    UnsupportedImageError: 415,
    DataError: 422,
    ImageError: 422,
    StoreError: 503,
}
REQUEST_ERRORS: tuple[type[Exception], ...] = (RefusalError, *_STATUSES)
USER_ERRORS: tuple[type[Exception], ...] = (*REQUEST_ERRORS, ModelError, SetupError)


def status_of(error: Exception) -> int:
    if isinstance(error, RefusalError):
        return error.status
    return next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
