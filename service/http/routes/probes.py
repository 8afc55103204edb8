from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import PlainTextResponse

from ...errors import RefusalError
from ...wiring import Service
from .schemas import Health, errors


def health(service: Service, needs_ready: bool) -> Health:
    if not service.is_live:
        raise RefusalError(503, "a worker has died; restart this replica")
    if needs_ready and not service.is_ready:
        raise RefusalError(503, "the service is shutting down; use another replica")
    return Health(live=True, ready=service.is_ready)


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
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(service.telemetry.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes
