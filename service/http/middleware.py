"""Around every request: an id, a log line, a count, and the one place where an exception becomes an answer."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import REQUEST_ERRORS, status_of
from ..monitoring.logs import request_id
from ..monitoring.prometheus import Telemetry

HANDLED: tuple[type[Exception], ...] = (*REQUEST_ERRORS, RequestValidationError, HTTPException, ClientDisconnect)

_SAFE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_POLLED = frozenset({"/healthz", "/readyz", "/metrics"})
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

log = logging.getLogger(__name__)


async def answer_error(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            problems = (f"{str(each['loc'][-1])[:40]}: {each['msg']}" for each in error.errors()[:5])
            return _error(422, "; ".join(problems))
        case HTTPException():
            return _error(error.status_code, f"{error.detail}; /docs lists the routes", dict(error.headers or {}))
        case ClientDisconnect():
            return _error(499, "the caller hung up")  # Nobody reads it; the status is for the log and the metrics.
        case _:
            return _error(status_of(error), str(error))


class Observer:
    def __init__(self, app: ASGIApp, telemetry: Telemetry, is_draining: Callable[[], bool]) -> None:
        self._app, self._telemetry, self._is_draining = app, telemetry, is_draining

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 0
        given = Headers(scope=scope).get("x-request-id", "")
        request_id.set(identifier := given if _SAFE_ID.fullmatch(given) else secrets.token_hex(8))

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = [(b"x-request-id", identifier.encode()), (b"x-content-type-options", b"nosniff")]
                closing = [(b"connection", b"close")] if self._is_draining() else []
                message["headers"] = [*message["headers"], *added, *closing]
            await send(message)

        try:
            await self._app(scope, receive, send_marked)
        except asyncio.CancelledError:
            if not status:
                await _error(503, "the service stopped before it could answer; retry")(scope, receive, send_marked)
            raise
        except Exception:
            log.exception("a request failed")
            if not status:
                message = f"internal error; the service's log has the details under request id {identifier}"
                await _error(500, message)(scope, receive, send_marked)
        finally:
            # The route's template, never the path or the query, which are the caller's text and may hold a secret.
            route, seconds = getattr(scope.get("route"), "path", "other"), time.perf_counter() - start
            self._telemetry.request(route, status, seconds)
            fields = {"method": scope["method"], "route": route, "status": status, "ms": round(1000 * seconds, 2)}
            log.log(logging.DEBUG if route in _POLLED else logging.INFO, "request", extra={"fields": fields})


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    printable = message.encode(errors="replace").decode()
    return JSONResponse({"error": printable}, status, headers or _HEADERS.get(status))
