"""The FastAPI application."""

from collections.abc import Collection
from typing import Any

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import ASGIApp

from keyvm.common.version import VERSION
from keyvm.models.base import ErrorBody
from keyvm.server.api import (
    admin,
    agent_accounts,
    approvals,
    audit,
    auth,
    backup,
    browser,
    builds,
    checkpoints,
    code,
    commands,
    computer,
    daemon,
    decisions,
    egress,
    events,
    file_links,
    files,
    git,
    logins,
    operations,
    policies,
    ports,
    removals,
    secrets,
    teams,
    templates,
    terminals,
    trees,
    tunnels,
    usage,
    volumes,
    workspaces,
)
from keyvm.server.api.context import Services
from keyvm.server.api.errors import handle_errors
from keyvm.server.api.guard import OAUTH_PATHS, Guard
from keyvm.server.api.identity import MCP_PATH

_PUBLIC_PATHS = {
    *("/v1/health", "/v1/proof", "/v1/client-versions", "/v1/template-recipe.schema.json"),
    *(route.path for route in auth.public_router.routes if isinstance(route, Route)),
}


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        # The guard checks credentials for all routes, out of FastAPI's sight.
        document = super().openapi()
        document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}]
        for path in _PUBLIC_PATHS:
            for operation in document["paths"][path].values():
                operation["security"] = []
        return document


def create_app(
    services: Services, console: ASGIApp, hosted: ASGIApp, former_ports: Collection[int]
) -> FastAPI:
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
    app.state.former_ports = former_ports
    for module in (
        commands,
        code,
        files,
        terminals,
        git,
        ports,
        tunnels,
        egress,
        workspaces,
        operations,
        policies,
        checkpoints,
        *(trees, secrets, volumes, templates, builds, browser, computer, backup),
        *(events, file_links),
        *(approvals, logins, agent_accounts, decisions),
        *(auth, teams, removals, audit, usage, admin, daemon),
    ):
        app.include_router(module.router)
    app.include_router(files.changes_router)
    app.include_router(daemon.metrics_router)
    app.include_router(auth.public_router)
    app.router.routes += [
        Route(path, console, name="console") for path in ("/", "/console", "/console/{page:path}")
    ]
    app.router.routes += [Route(path, hosted, name="mcp") for path in (MCP_PATH, *OAUTH_PATHS)]
    handle_errors(app)
    app.add_middleware(Guard, services=services, public_paths=_PUBLIC_PATHS)
    return app
