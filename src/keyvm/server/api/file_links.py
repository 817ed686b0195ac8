"""Signed links that download or upload one file, for a holder who has no other credential."""

import posixpath
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.tokens import SIGNED_PATH
from keyvm.models.files import FileLink, FileLinkRequest, WriteReply
from keyvm.server.api.context import caller_of, services_of, workspace_for_tool
from keyvm.server.api.files import file_response, files_of
from keyvm.workspaces.controller import WorkspaceController

router = APIRouter(prefix="/v1", tags=["files"])
_PURPOSE = "files"
FILE_LINKS = f"{SIGNED_PATH}{_PURPOSE}/"
_ROUTE = f"/signed/{_PURPOSE}/{{token}}/{{name}}"
_RESUME_SECONDS = 60


@router.post("/workspaces/{workspace_id}/files/links", status_code=201)
async def create_file_link(workspace_id: str, body: FileLinkRequest, request: Request) -> FileLink:
    """Make a link to a path. It ends when it expires, or with the key or the membership that has made it."""
    workspace = await workspace_for_tool(request, workspace_id, "files", None)
    if body.action == "download":
        info = await files_of(request, workspace).stat(workspace, body.path, False)
        if info.type != "file":
            hint = "Pack a folder into one file first, with zip or tar."
            raise KeyvmError(
                "conflict", f"{info.path} is not a file.", reason="not_a_regular_file", hint=hint
            )
    expires_at = datetime.now(UTC) + timedelta(seconds=body.ttl_seconds)
    claims = body.model_dump(exclude={"ttl_seconds"})
    claims |= {
        "project_id": workspace.record.project_id,
        "id": workspace.id,
        "issuer": caller_of(request).issuer,
    }
    token = services_of(request).accounts.tokens.seal(_PURPOSE, claims, expires_at)
    name = posixpath.basename(body.path).strip(".") or "file"
    url = f"{request.state.origin}{FILE_LINKS}{token}/{quote(name, safe='')}"
    return FileLink(url=url, method="GET" if body.action == "download" else "PUT", expires_at=expires_at)


async def _linked(request: Request, token: str, action: str) -> tuple[WorkspaceController, dict[str, Any]]:
    services = services_of(request)
    claims = services.accounts.tokens.claims_of_url(_PURPOSE, token)
    if not services.accounts.is_valid_issuer(claims["issuer"]):
        raise KeyvmError(
            "forbidden", "The link has ended with the access of its maker.", hint="Ask for a new one."
        )
    if claims["action"] != action:
        raise KeyvmError("forbidden", f"This link can only {claims['action']}.", hint="Ask for another.")
    workspace = await services.workspaces.registry.get(claims["project_id"], claims["id"])
    workspace.require_living()
    return workspace, claims


async def _resume(request: Request, workspace: WorkspaceController) -> None:
    """Do for a link's holder what a client would do for itself."""
    if workspace.state != "running" and not workspace.is_file_first:
        lifecycle = services_of(request).workspaces.lifecycle
        if failure := await lifecycle.ensure_running(workspace, _RESUME_SECONDS):
            raise KeyvmError("service_unavailable", failure.message, reason="wake_failed", hint="Try again.")


async def _limited(content: AsyncIterator[bytes], most: int | None) -> AsyncIterator[bytes]:
    size = 0
    async for part in content:
        if most is not None and (size := size + len(part)) > most:
            message = f"This link takes up to {most} bytes, so nothing was written."
            raise KeyvmError(
                "payload_too_large", message, reason="file_too_large", hint="Send a smaller file."
            )
        yield part


@router.get(_ROUTE, include_in_schema=False)
async def download_linked_file(token: str, request: Request) -> Response:
    workspace, claims = await _linked(request, token, "download")
    files = files_of(request, workspace)
    try:
        return await file_response(files, workspace, claims["path"])
    except KeyvmError as error:
        if error.code != "workspace_not_running":
            raise
    await _resume(request, workspace)
    return await file_response(files, workspace, claims["path"])


@router.put(_ROUTE, include_in_schema=False)
async def upload_linked_file(token: str, request: Request) -> WriteReply:
    workspace, claims = await _linked(request, token, "upload")
    await _resume(request, workspace)
    content = _limited(request.stream(), claims["max_bytes"])
    files = files_of(request, workspace)
    return await files.write(
        workspace, claims["path"], content, mode=None, create_parents=True, append=False, key=None
    )


@router.options(_ROUTE, include_in_schema=False)
async def allow_pages_to_use_link() -> Response:
    headers = {"Access-Control-Allow-Methods": "GET, PUT", "Access-Control-Allow-Headers": "*"}
    return Response(status_code=204, headers=headers)
