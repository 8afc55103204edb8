"""The one place where an exception becomes an HTTP answer."""

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from ...calibrators.errors import DataError, TooLargeError, describe_problems
from ...models.errors import ImageError, OversizedImageError, UnsupportedImageError
from ..errors import (
    ConflictError,
    ModelFailureError,
    NoModelError,
    OverloadedError,
    StoreError,
    UnknownVersionError,
    WorkerStoppedError,
)


class RefusalError(Exception):
    """A request that is refused for the way it uses HTTP. The message names the cause and the remedy."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


_STATUSES: dict[type[Exception], int] = {
    UnknownVersionError: 404,
    ConflictError: 409,
    NoModelError: 409,
    TooLargeError: 413,
    OversizedImageError: 413,
    UnsupportedImageError: 415,
    DataError: 422,
    ImageError: 422,
    RequestValidationError: 422,
    ClientDisconnect: 499,  # Nobody reads this answer. The status is for the log and the metrics.
    ModelFailureError: 500,
    OverloadedError: 503,
    StoreError: 503,
    WorkerStoppedError: 503,
}
HANDLED: tuple[type[Exception], ...] = (RefusalError, HTTPException, *_STATUSES)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def status_of(error: Exception) -> int:
    if isinstance(error, RefusalError):
        return error.status
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)


async def answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, f"{error.detail}; /docs lists the routes", dict(error.headers or {}))
    message = describe_problems(error.errors()) if isinstance(error, RequestValidationError) else str(error)
    return error_response(status_of(error), message)


def error_response(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": printable(message)}, status, headers or _HEADERS.get(status))


def printable(message: str) -> str:
    """A caller's text may hold lone surrogates, which UTF-8 cannot encode."""
    return message.encode(errors="replace").decode()
