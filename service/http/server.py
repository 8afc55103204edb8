"""Listen, and on SIGTERM stop in the order that loses no request."""

import gc
import logging
import signal
import socket
import sys
import threading
from types import FrameType

import uvicorn

from ..errors import SetupError
from ..settings import Settings
from ..wiring import Service, build_service
from .app import create_app

log = logging.getLogger(__name__)


class _DrainingServer(uvicorn.Server):
    """Readiness goes off first. New requests are served for the drain delay, while load balancers notice."""

    def __init__(self, service: Service) -> None:
        self._service = service
        super().__init__(
            uvicorn.Config(
                create_app(service),
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                ws="none",
                timeout_keep_alive=75,  # Longer than a load balancer's, so that it is the one to close.
                timeout_graceful_shutdown=service.settings.drain_seconds,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("serving %s at %s", self._service.subject.name, url, extra={"fields": {"url": url}})

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self._service.draining and sig == signal.SIGINT
        self._service.draining = True
        delay = self._service.settings.drain_delay if sig == signal.SIGTERM else 0
        threading.Timer(delay, setattr, (self, "should_exit", True)).start()


def serve(settings: Settings) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # As a container's first process, we get no default.
    listener = _bind(settings.host, settings.port)
    server = _DrainingServer(build_service(settings))
    # torch leaves a million objects behind, and each full collection would stall every request to look at them.
    gc.collect()
    gc.freeze()
    # The worker gives the interpreter up at every tensor operation, and by default may wait 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Claim the port before the slow work of loading; connections are refused until we listen."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None
    return listener
