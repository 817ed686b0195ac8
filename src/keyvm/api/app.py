"""The FastAPI application."""

from typing import Any

from fastapi import FastAPI

from keyvm.api import (
    browser,
    builds,
    checkpoints,
    commands,
    computer,
    daemon,
    egress,
    files,
    git,
    moving,
    operations,
    policies,
    ports,
    secrets,
    templates,
    terminals,
    trees,
    volumes,
    workspaces,
)
from keyvm.api.context import Services
from keyvm.api.errors import handle_errors
from keyvm.api.guard import Guard
from keyvm.models.base import ErrorBody
from keyvm.version import VERSION


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        # The guard checks credentials for all routes, out of FastAPI's sight.
        document = super().openapi()
        document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}]
        return document


def create_app(services: Services) -> FastAPI:
    app = _Api(
        title="keyvm",
        version=VERSION,
        openapi_url="/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": ErrorBody, "description": "A refusal or failure"}},
    )
    app.state.services = services
    for module in (
        commands,
        files,
        terminals,
        git,
        ports,
        egress,
        workspaces,
        operations,
        policies,
        checkpoints,
        *(trees, secrets, volumes, templates, builds, browser, computer, moving),
        daemon,
    ):
        app.include_router(module.router)
    app.include_router(files.changes_router)
    app.include_router(daemon.metrics_router)
    handle_errors(app)
    app.add_middleware(Guard, services=services)
    return app
