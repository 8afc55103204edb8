"""What happens around every request: its id, its log line and count, its claim on memory, and the path prefix."""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass

from starlette.datastructures import URL, Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..inference.admission import Admission
from ..monitoring.logs import request_id
from ..wiring import Service
from .errors import error_response

_SAFE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_POLLED = {"/healthz", "/readyz", "/metrics", "/v1/model", "/v1/monitor", "/admin/refit", "/admin/calibrations"}
_PIECE_BYTES = 2**18

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Observed:
    """Gives each request an id, logs and counts it, and answers for it if it fails unexpectedly."""

    app: ASGIApp
    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, status = time.perf_counter(), 0
        given = Headers(scope=scope).get("x-request-id", "")
        request_id.set(identifier := given if _SAFE_ID.fullmatch(given) else secrets.token_hex(8))

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                added = [(b"x-request-id", identifier.encode()), (b"x-content-type-options", b"nosniff")]
                closing = [(b"connection", b"close")] if self.service.is_draining or status == 408 else []
                message["headers"] = [*message["headers"], *added, *closing]
            await send(message)

        try:
            await self.app(scope, receive, send_marked)
        except asyncio.CancelledError:
            if not status:
                await error_response(503, "the service stopped before answering; retry")(scope, receive, send_marked)
            raise
        except Exception:
            log.exception("a request failed")
            if not status:
                message = f"internal error; the service's log has the details under request id {identifier}"
                await error_response(500, message)(scope, receive, send_marked)
        finally:
            # Log the route's template. The path and the query are the caller's text, and may hold a secret.
            route, seconds = getattr(scope.get("route"), "path", "other"), time.perf_counter() - start
            self.service.prometheus.request(route, status, seconds)
            fields = {"method": scope["method"], "route": route, "status": status, "ms": round(1000 * seconds, 2)}
            is_polled = scope["method"] == "GET" and route in _POLLED
            log.log(logging.DEBUG if is_polled else logging.INFO, "request", extra={"fields": fields})


@dataclass(frozen=True)
class Admitted:
    """Gives each request its ticket, as `request.state.ticket`, and keeps it until the caller has read the answer."""

    app: ASGIApp
    admission: Admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_pieces(message: Message) -> None:
            """The server buffers whatever it is handed, and waits for a slow reader only between pieces."""
            if len(body := message.get("body", b"")) <= _PIECE_BYTES:
                return await send(message)
            self.admission.set_held(ticket, len(body))
            for start in range(0, len(body), _PIECE_BYTES):
                await send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
            return await send({**message, "body": b""})

        with self.admission.ticket() as ticket:
            scope.setdefault("state", {})["ticket"] = ticket
            await self.app(scope, receive, send_in_pieces)


@dataclass(frozen=True)
class Prefixed:
    """Serves under a path prefix, whether or not the proxy in front strips it."""

    app: ASGIApp
    prefix: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_relative(message: Message) -> None:
            """Redirect by path alone, since we do not know the scheme and the host that the caller used."""
            if message.get("status") == 307:
                headers = MutableHeaders(scope=message)
                headers["location"] = str(URL(headers["location"]).replace(scheme="", netloc=""))
            await send(message)

        if scope["type"] == "http":
            has_prefix = f"{scope['path']}/".startswith(f"{self.prefix}/")
            scope.update(root_path=self.prefix, path=scope["path"] if has_prefix else self.prefix + scope["path"])
        await self.app(scope, receive, send_relative)
