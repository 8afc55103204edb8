"""Liveness, readiness, metrics, and the monitor."""

from contextlib import suppress

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import PlainTextResponse

from ...errors import StoreError
from ...wiring import Service
from ..errors import RefusalError
from .schemas import Health, MonitorReport, errors


def health(service: Service, needs_ready: bool) -> Health:
    if not service.is_live:
        raise RefusalError(503, "a worker has died; restart this replica")
    if needs_ready and service.is_draining:
        raise RefusalError(503, "the service is shutting down; use another replica")
    return Health(live=True, ready=not service.is_draining)


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["operations"])

    @routes.get("/healthz", responses=errors(503))
    async def liveness() -> Health:
        """Fails once a worker or the device has died."""
        return health(service, needs_ready=False)

    @routes.get("/readyz", responses=errors(503))
    async def readiness() -> Health:
        """Also fails while shutting down. The store plays no part, since predictions go on without it."""
        return health(service, needs_ready=True)

    @routes.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(service.prometheus.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.get("/v1/monitor")
    def monitor() -> MonitorReport:
        """Drift in this replica's traffic, and what the whole fleet's audit labels show."""
        version = service.active.version
        if service.active.store_is_up:
            with suppress(StoreError):  # The figures from before the store went away are still worth showing.
                service.audit.measure(version.number)
        return MonitorReport(drift=service.drift.status(version), audit=service.audit.figures)

    return routes
