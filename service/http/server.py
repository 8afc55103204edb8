"""Listen, and on SIGTERM stop in the order that loses no request."""

import gc
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn

from ..errors import SetupError
from ..settings import Settings
from ..wiring import Service
from .app import create_app
from .connection import Connection

log = logging.getLogger(__name__)


class _DrainingServer(uvicorn.Server):
    """Readiness goes off first. New requests are served for the drain delay, while load balancers notice."""

    def __init__(self, service: Service) -> None:
        self._service = service
        super().__init__(
            uvicorn.Config(
                create_app(service),
                http=Connection,
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                ws="none",
                timeout_keep_alive=service.settings.keep_alive_seconds,
                timeout_graceful_shutdown=service.settings.drain_seconds,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("serving %s at %s", self._service.predictor.name, url, extra={"fields": {"url": url}})

    async def on_tick(self, counter: int) -> bool:
        """Exit once a worker has died, since Docker restarts a container that exits, but not an unhealthy one."""
        return await super().on_tick(counter) or not self._service.is_live

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit = self._service.is_draining and sig == signal.SIGINT
        self._service.is_draining = True
        delay = self._service.settings.drain_delay if sig == signal.SIGTERM else 0
        threading.Timer(delay, setattr, (self, "should_exit", True)).start()


def serve(settings: Settings) -> int:
    """Serve until told to stop, and return the exit status."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # A container's first process has no default handler.
    with _claimed_port(settings.host, settings.port) as listener:
        service = Service(settings)
    server = _DrainingServer(service)
    # torch leaves a million objects behind, and each full collection would stall every request to look at them.
    gc.collect()
    gc.freeze()
    # A worker gives up the interpreter at every array operation, and by default may wait 5 ms to get it back.
    sys.setswitchinterval(0.0005)
    service.start()
    server.run([listener])
    status = 0 if service.is_live else 1
    service.stop()
    return status


@contextmanager
def _claimed_port(host: str, port: int) -> Iterator[socket.socket]:
    """Hold the port during the slow work of loading, so that a clash shows at once. Connections are still refused."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    # SO_REUSEADDR gets past a former server's lingering connections, so it must be on once we listen. Before that it
    # would let a second server bind the same port, so we first try without it.
    for reuse in (False, True):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
        try:
            listener.bind((host, port))
            break
        except OSError as error:
            if reuse:
                raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port") from None
    yield listener
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
