"""Data-plane routes for files."""

import posixpath
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response

from keyvm.common.errors import not_for_mode
from keyvm.features.file_first.files import TreeFiles
from keyvm.models.files import (
    AbsolutePath,
    Changes,
    FileInfo,
    FolderReply,
    FolderRequest,
    GuestPath,
    GuestUser,
    Listing,
    Mode,
    MoveRequest,
    PatchReply,
    PatchRequest,
    Picture,
    SealedReply,
    SealedRequest,
    SearchReply,
    SearchRequest,
    UserName,
    WriteReply,
)
from keyvm.server.api.context import IdempotencyKey, IfMatch, services_of, workspace_for_tool
from keyvm.server.api.streaming import GuestStream
from keyvm.workspaces.calls import archives
from keyvm.workspaces.calls.changes import list_changes
from keyvm.workspaces.calls.files import FileHead, Files, served_from
from keyvm.workspaces.calls.sealed import read_sealed
from keyvm.workspaces.controller import WorkspaceController

router = APIRouter(prefix="/v1/workspaces/{workspace_id}/files", tags=["files"])
changes_router = APIRouter(prefix="/v1/workspaces/{workspace_id}", tags=["files"])
_BYTES = "application/octet-stream"
_TAR = "application/x-tar"
# A browser must never show or run a guest's file on the API's origin.
_ONLY_TO_SAVE = {
    "Content-Security-Policy": "default-src 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
PathQuery = Annotated[GuestPath, Query()]


def files_of(
    request: Request, workspace: WorkspaceController, expected: int | None = None
) -> Files | TreeFiles:
    services = services_of(request)
    if workspace.is_file_first:
        return TreeFiles(services.revisions, expected)
    if expected is not None:
        raise not_for_mode("processful", "If-Match")
    return services.workspaces.files


async def _target(
    request: Request, workspace_id: str, expected: int | None = None
) -> tuple[Files | TreeFiles, WorkspaceController]:
    workspace = await workspace_for_tool(request, workspace_id, "files", None)
    return files_of(request, workspace, expected), workspace


async def file_response(
    files: Files | TreeFiles,
    workspace: WorkspaceController,
    path: str,
    offset: int = 0,
    length: int | None = None,
) -> Response:
    parts = files.read(workspace, path, offset, length)
    head = await anext(parts)
    assert isinstance(head, FileHead)
    headers = _ONLY_TO_SAVE | {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), safe='')}",
        "Content-Length": str(head.length),
        "X-File-Size": str(head.size),
        "X-Served-From": head.served_from,
    }
    if head.revision:
        headers["X-File-Revision"] = head.revision

    async def content() -> AsyncIterator[bytes]:
        async for part in parts:
            assert isinstance(part, bytes)
            yield part

    return GuestStream(content(), parts, _BYTES, headers=headers)


@router.get("", response_class=Response, responses={200: {"content": {_BYTES: {}}}})
async def read_file(
    workspace_id: str,
    path: PathQuery,
    request: Request,
    offset: Annotated[int, Query(ge=0)] = 0,
    length: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    files, workspace = await _target(request, workspace_id)
    return await file_response(files, workspace, path, offset, length)


@router.get("/picture")
async def read_picture(
    workspace_id: str,
    path: PathQuery,
    request: Request,
    max_edge: Annotated[int, Query(ge=16, le=8000, description="In pixels")] = 1568,
) -> Picture:
    """Read a picture as a PNG or JPEG of at most 3 MiB, upright and scaled down to fit."""
    workspace = await workspace_for_tool(request, workspace_id, "files")
    return await services_of(request).workspaces.files.picture(workspace, path, max_edge)


@router.get("/archive", response_class=Response, responses={200: {"content": {_TAR: {}}}})
async def download_folder(workspace_id: str, path: PathQuery, request: Request) -> Response:
    """Read a folder as a tar archive. The guest writes it, so do not trust its names and links."""
    workspace = await workspace_for_tool(request, workspace_id, "files")
    chunks = archives.pack(services_of(request).workspaces.access, workspace, path)
    await anext(chunks)
    return GuestStream(chunks, chunks, _TAR, headers=_ONLY_TO_SAVE)


@router.put("/archive", status_code=204, openapi_extra={"requestBody": {"content": {_TAR: {}}}})
async def upload_folder(workspace_id: str, path: PathQuery, request: Request) -> None:
    """Unpack a tar archive into a folder. Each file is replaced in one step, and nothing else is deleted."""
    workspace = await workspace_for_tool(request, workspace_id, "files")
    await archives.unpack(services_of(request).workspaces.access, workspace, path, request.stream())


@router.put("", openapi_extra={"requestBody": {"content": {_BYTES: {}}}})
async def write_file(
    workspace_id: str,
    path: PathQuery,
    request: Request,
    mode: Annotated[Mode | None, Query()] = None,
    create_parents: bool = False,
    append: bool = False,
    owner: Annotated[UserName | None, Query(description="Who gets a new file and new folders")] = None,
    idempotency_key: IdempotencyKey = None,
    if_match: IfMatch = None,
) -> WriteReply:
    """Write a file atomically. It is on the host's disk when the response comes."""
    files, workspace = await _target(request, workspace_id, if_match)
    if owner and not isinstance(files, Files):
        raise not_for_mode("file_first", "owner")
    write = partial(files.write, owner=owner) if isinstance(files, Files) else files.write
    return await write(
        workspace,
        path,
        request.stream(),
        mode=mode,
        create_parents=create_parents,
        append=append,
        key=idempotency_key,
    )


@router.delete("", status_code=204)
async def delete_file(
    workspace_id: str,
    path: PathQuery,
    request: Request,
    recursive: bool = False,
    idempotency_key: IdempotencyKey = None,
    if_match: IfMatch = None,
) -> None:
    files, workspace = await _target(request, workspace_id, if_match)
    await files.remove(workspace, path, recursive, idempotency_key)


@router.post("/mkdir")
async def make_folder(
    workspace_id: str, body: FolderRequest, request: Request, idempotency_key: IdempotencyKey = None
) -> FolderReply:
    """Make a folder and those above it, unless they exist."""
    workspace = await workspace_for_tool(request, workspace_id, "files")
    return await services_of(request).workspaces.files.make_folder(workspace, body, idempotency_key)


@router.post("/move")
async def move_file(
    workspace_id: str, body: MoveRequest, request: Request, idempotency_key: IdempotencyKey = None
) -> FileInfo:
    """Rename a file or a folder within one file system. That replaces a file at `to`."""
    workspace = await workspace_for_tool(request, workspace_id, "files")
    return await services_of(request).workspaces.files.move(workspace, body, idempotency_key)


@router.get("/owner")
async def get_owner(workspace_id: str, name: Annotated[UserName, Query()], request: Request) -> GuestUser:
    """Describe one of the workspace's users."""
    workspace = await workspace_for_tool(request, workspace_id, "files")
    return await services_of(request).workspaces.files.user(workspace, name)


@router.get("/stat")
async def stat_file(
    workspace_id: str, path: PathQuery, request: Request, response: Response, revision: bool = False
) -> FileInfo:
    files, workspace = await _target(request, workspace_id)
    info = await files.stat(workspace, path, revision)
    response.headers["X-Served-From"] = served_from(workspace)
    return info


@router.get("/list")
async def list_files(
    workspace_id: str,
    path: PathQuery,
    request: Request,
    response: Response,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Listing:
    """List a folder's entries, in the order of their names."""
    files, workspace = await _target(request, workspace_id)
    listing = await files.list(workspace, path, limit)
    response.headers["X-Served-From"] = served_from(workspace)
    return listing


@router.post("/search", response_model_exclude_none=True)
async def search_files(
    workspace_id: str, body: SearchRequest, request: Request, response: Response
) -> SearchReply:
    files, workspace = await _target(request, workspace_id)
    found = await files.search(workspace, body)
    response.headers["X-Served-From"] = served_from(workspace)
    return found


@router.post("/patch")
async def patch_file(
    workspace_id: str,
    body: PatchRequest,
    request: Request,
    idempotency_key: IdempotencyKey = None,
    if_match: IfMatch = None,
) -> PatchReply:
    files, workspace = await _target(request, workspace_id, if_match)
    return await files.patch(workspace, body, idempotency_key)


@router.post("/read-many", response_model_exclude_none=True)
async def read_sealed_files(workspace_id: str, body: SealedRequest, request: Request) -> SealedReply:
    """Read whole files from one saved state of a suspended workspace, without waking it."""
    workspace = await workspace_for_tool(request, workspace_id, "files")
    return await read_sealed(services_of(request).workspaces.access, workspace, body)


@changes_router.get("/changes")
async def get_changes(
    workspace_id: str,
    request: Request,
    path_prefix: Annotated[AbsolutePath, Query()] = "/",
    limit: Annotated[int, Query(ge=1, le=1000)] = 200,
    cursor: Annotated[str, Query(max_length=16_384, pattern=r"^([0-9a-f]{2})*$")] = "",
    hash: bool = False,
    summary: bool = False,
) -> Changes:
    """List what differs from the workspace's template or image, in the paths' byte order."""
    workspace = await workspace_for_tool(request, workspace_id, "files")
    workspaces = services_of(request).workspaces
    return await list_changes(
        workspaces.access,
        workspaces.runtimes.images_folder,
        workspace,
        prefix=path_prefix,
        after=bytes.fromhex(cursor),
        limit=limit,
        with_hash=hash,
        with_summary=summary,
    )
