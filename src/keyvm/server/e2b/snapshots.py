"""Snapshots. Each is a suspended fork, so it has the sandbox's memory and outlives it."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Response

from keyvm.models.templates import Slug
from keyvm.server.e2b.context import WithKey
from keyvm.server.e2b.errors import unsupported
from keyvm.server.e2b.making import DEFAULT_TEMPLATES, deleted_on_failure, without_tag
from keyvm.server.e2b.sandboxes import NEXT_TOKEN, NextToken, PageSize
from keyvm.server.e2b.wire import Wire
from keyvm.store.records import SandboxRecord, new_id

router = APIRouter()
_KEY_PREFIX = "e2b-snapshot/"


class _NewSnapshot(Wire):
    name: Slug | None = None
    memory: bool = True


def _describe(record: SandboxRecord) -> dict[str, object]:
    return {"snapshotID": record.name, "names": [record.alias] if record.alias else []}


@router.post("/sandboxes/{name}/snapshots", status_code=201)
async def take_snapshot(name: str, body: _NewSnapshot, control: WithKey) -> object:
    sandboxes = control.edge.sandboxes
    record, source = await control.sandbox(name)
    if not body.memory:
        raise unsupported("A snapshot without the memory", "Run `keyvm ws save`, which makes a template.")
    if body.name in DEFAULT_TEMPLATES:
        raise unsupported(f"Replacing the template {body.name}", "Choose another name.")
    snapshot = replace(
        record, id=new_id(), name=sandboxes.new_name(), snapshot_of=name, alias=body.name, is_public=False
    )
    copy = await source.fork(_KEY_PREFIX + snapshot.name, wait=False)
    async with deleted_on_failure(copy):
        # The suspend is queued right behind the fork, so the copy's programs run for only a moment.
        await copy.suspend()
        snapshot = replace(snapshot, workspace_id=copy.id, is_paused=True, ends_at=None, key_ids=[])
        return _describe(await sandboxes.add(snapshot, sandboxes.env_of(record)))


@router.get("/snapshots")
async def list_snapshots(
    control: WithKey,
    response: Response,
    sandbox: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    limit: PageSize = 100,
    cursor: NextToken = None,
) -> object:
    wanted = name and without_tag(name)
    found = [
        one
        for one in await control.edge.sandboxes.find_all(project_id=control.project_id, is_paused=True)
        if one.snapshot_of and sandbox in (None, one.snapshot_of) and wanted in (None, one.name, one.alias)
    ]
    rest = sorted(
        (one for one in found if not cursor or one.id < cursor), key=lambda one: one.id, reverse=True
    )
    if len(rest) > limit:
        response.headers[NEXT_TOKEN] = rest[limit - 1].id
    return list(map(_describe, rest[:limit]))
