"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from .. import VERSION
from ..wiring import Service
from .middleware import HANDLED, Observer, answer_error
from .routes import admin, inference_protocol, page, predictions, probes


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.start()
        yield
        service.stop()

    app = FastAPI(
        title="calibserve",
        version=VERSION,
        summary="Recalibrated Monte Carlo dropout predictions, with out-of-distribution scores.",
        lifespan=lifespan,
        redoc_url=None,
        exception_handlers=dict.fromkeys(HANDLED, answer_error),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for routes in (predictions, inference_protocol, probes, admin, page):
        app.include_router(routes.router(service))
    app.add_middleware(Observer, telemetry=service.telemetry, is_draining=lambda: service.draining)
    return app
