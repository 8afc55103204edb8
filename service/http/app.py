"""The FastAPI application."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from .. import VERSION
from ..wiring import Service
from .errors import HANDLED, answer_error
from .middleware import Admitted, Observed, Prefixed
from .routes import admin, feedback, health, inference_protocol, page, predictions


def create_app(service: Service) -> FastAPI:
    settings = service.settings
    app = FastAPI(
        title="calibserve",
        version=VERSION,
        summary="Tells you how far to trust an image classifier.",
        redoc_url=None,
        exception_handlers=dict.fromkeys(HANDLED, answer_error),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for routes in (predictions, inference_protocol, health, feedback, admin, page):
        app.include_router(routes.router(service))

    # Each middleware wraps those that were added before it.
    app.add_middleware(Admitted, admission=service.scheduler.admission)
    app.add_middleware(Observed, service=service)
    app.add_middleware(Prefixed, prefix=(settings.root_path or "").rstrip("/"))
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=[origin.strip().rstrip("/") for origin in settings.cors_origins.split(",")],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Retry-After", "Inference-Header-Content-Length"],
        )
    return app
