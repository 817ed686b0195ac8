"""Building, finding and deleting templates."""

import asyncio
import contextlib
import shutil
import time
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import anyio
from fastapi import APIRouter, Query, Request
from fastapi import Path as InPath
from pydantic import Field

from keyvm.client import recipe_uploads
from keyvm.client.connection.wire import checked, once
from keyvm.common.errors import KeyvmError
from keyvm.models.templates import Build, BuildLog, BuildRequest, Slug
from keyvm.server.e2b import recipes
from keyvm.server.e2b.context import Control, Edge, WithKey
from keyvm.server.e2b.errors import unsupported
from keyvm.server.e2b.making import DEFAULT_TEMPLATES, Size, find_snapshots, slug_of, without_tag
from keyvm.store.records import now

router = APIRouter()
_PURPOSE = "e2b upload"
_UPLOAD_LIFE = timedelta(hours=1)
_SEARCHED_BUILDS = 100
_LINES_AT_ONCE = 1000
_Hash = Annotated[str, InPath(pattern=r"^[0-9a-f]{1,128}$")]
# The SDK gets a build's id before it sends the steps, so the id carries the size until then.
_BuildId = Annotated[str, InPath(pattern=r"^[0-9a-f]{32}-[0-9]{1,4}-[0-9]{1,10}$")]


class _NewBuild(Size):
    name: str = Field(max_length=128)


def _upload_file(edge: Edge, project_id: str, digest: str) -> Path:
    return edge.uploads / f"{project_id}-{digest}"


def _drop_old_uploads(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if file.stat().st_mtime < time.time() - _UPLOAD_LIFE.total_seconds():
                file.unlink()


@router.post("/v3/templates", status_code=202)
async def name_build(body: _NewBuild, control: WithKey) -> object:
    slug = checked(BuildRequest, template_slug=without_tag(body.name), recipe={})["template_slug"]
    if slug in DEFAULT_TEMPLATES:
        raise unsupported(f"Replacing the template {slug}", "Choose another name.")
    build_id = f"{uuid.uuid4().hex}-{body.cpu_count or 0}-{body.memory_mb or 0}"
    return {
        "templateID": slug,
        "buildID": build_id,
        "public": False,
        "names": [slug],
        "aliases": [slug],
        "tags": [],
    }


@router.get("/templates/{slug}/files/{digest}", status_code=201)
async def link_upload(slug: Slug, digest: _Hash, control: WithKey, request: Request) -> object:
    claims = {"key_id": control.key_id, "digest": digest}
    token = control.edge.services.accounts.tokens.seal(_PURPOSE, claims, now() + _UPLOAD_LIFE)
    return {"present": False, "url": f"{request.state.origin}/templates/uploads/{token}"}


@router.put("/templates/uploads/{token}", status_code=204)
async def upload(token: str, request: Request) -> None:
    edge: Edge = request.app.state.edge
    accounts = edge.services.accounts
    claims = accounts.tokens.claims_of_url(_PURPOSE, token)
    target = _upload_file(edge, accounts.keys.caller(claims["key_id"]).project_id, claims["digest"])
    await asyncio.to_thread(_drop_old_uploads, edge.uploads)
    draft = anyio.Path(edge.uploads / uuid.uuid4().hex)
    try:
        async with await draft.open("wb") as file:
            async for chunk in request.stream():
                await file.write(chunk)
                free = await asyncio.to_thread(lambda: shutil.disk_usage(edge.uploads).free)
                if file.wrapped.tell() > min(recipes.MAX_CONTEXT_BYTES, free):
                    message = "The upload has over 5 GiB, or is too large for the host's disk."
                    raise KeyvmError("payload_too_large", message, hint="Copy less.")
        await draft.replace(target)
    finally:
        await draft.unlink(missing_ok=True)


async def _upload_context(control: Control, plan: recipes.Plan) -> str | None:
    uploads = {
        number: _upload_file(control.edge, control.project_id, step.files_hash or "")
        for number, step in enumerate(plan.steps)
        if step.type == "COPY"
    }
    if not uploads:
        return None
    merged = control.edge.uploads / uuid.uuid4().hex
    try:
        await asyncio.to_thread(recipes.merge, uploads, merged)
        sha256, size = await asyncio.to_thread(recipe_uploads.measure, merged)
        await control.client.templates._upload(merged, {"sha256": sha256, "size": size, "kind": "tar"})
    except FileNotFoundError:
        hint = "Build again. In a cluster, send all of a build's requests to one node."
        raise KeyvmError("bad_request", "A step's files have not been uploaded.", hint=hint) from None
    finally:
        await anyio.Path(merged).unlink(missing_ok=True)
    return f"sha256:{sha256}"


@router.post("/v2/templates/{slug}/builds/{build_id}", status_code=202)
async def start_build(slug: Slug, build_id: _BuildId, plan: recipes.Plan, control: WithKey) -> None:
    _, cpus, memory = build_id.split("-")
    limits = {"cpu_millis": int(cpus) * 1000, "memory_mib": int(memory)}
    recipe = recipes.recipe_of(plan, {name: value for name, value in limits.items() if value})
    if context := await _upload_context(control, plan):
        recipe["dockerfile"]["context"] = context
    # The first line is how the build is found again by this id.
    recipe["dockerfile"]["text"] = f"# {build_id}\n{recipe['dockerfile']['text']}"
    no_cache = plan.force or any(step.force for step in plan.steps)
    body = checked(BuildRequest, template_slug=slug, recipe=recipe, auto_publish=True, no_cache=no_cache)
    path = await control.client.templates._builds()
    await control.client._transport.call(Build, "POST", path, body=body, headers=once())


async def _find_build(control: Control, slug: str, build_id: str) -> Build:
    for build in await control.client.templates.builds(slug, limit=_SEARCHED_BUILDS):
        if ((build.recipe or {}).get("dockerfile") or {}).get("text", "").startswith(f"# {build_id}\n"):
            return build
    raise KeyvmError("not_found", "There is no such build.", hint="Run `keyvm template ls`.")


@router.get("/templates/{slug}/builds/{build_id}/status")
async def get_status(
    slug: Slug,
    build_id: _BuildId,
    control: WithKey,
    offset: Annotated[int, Query(alias="logsOffset", ge=0)] = 0,
) -> object:
    build = await _find_build(control, slug, build_id)
    path = f"{await control.client.templates._builds(build.id)}/log"
    text = bytearray()
    place = 0
    while (log := await control.client._transport.call(BuildLog, "GET", path, {"offset": place})).data:
        text += log.data
        place = log.next_offset
    # The last piece is a line that is not finished, or nothing.
    lines = text.decode(errors="replace").split("\n")[:-1][offset : offset + _LINES_AT_ONCE]
    build = log.build
    status = {"queued": "waiting", "published": "ready"}.get(
        build.state, "error" if build.done else "building"
    )
    reason = build.failure.message if build.failure else "The build was canceled."
    return {
        "templateID": slug,
        "buildID": build_id,
        "status": status,
        "logs": [],
        "logEntries": [{"timestamp": now(), "level": "info", "message": line} for line in lines],
    } | ({"reason": {"message": reason}} if status == "error" else {})


@router.get("/templates/aliases/{name:path}")
async def find_template(name: str, control: WithKey) -> object:
    if snapshots := await find_snapshots(control, name):
        return {"templateID": snapshots[0].name, "public": False}
    await control.client.templates.get(slug_of(name))
    return {"templateID": without_tag(name), "public": False}


@router.delete("/templates/{name}", status_code=204)
async def delete_template(name: str, control: WithKey) -> None:
    if name == "tags":
        raise unsupported("A template's tag")
    snapshots = await find_snapshots(control, name)
    for snapshot in snapshots:
        await (await control.client.get_by_id(snapshot.workspace_id)).delete()
    if not snapshots:
        await control.client.templates.delete(slug_of(name))
