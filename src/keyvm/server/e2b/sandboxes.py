"""The routes that create, find, pause and end sandboxes."""

import asyncio
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime, Field

from keyvm.common.errors import KeyvmError
from keyvm.features.sandboxes.service import no_sandbox, paused, running_for
from keyvm.models.base import Page
from keyvm.models.workspaces import WorkspaceView
from keyvm.server.api.context import IdempotencyKey
from keyvm.server.e2b import errors, making, network
from keyvm.server.e2b.context import InSandbox, WithKey
from keyvm.server.e2b.making import DEFAULT_SECONDS, KEY_PREFIX, NewSandbox, Seconds, credentials
from keyvm.server.e2b.wire import ENVD_VERSION, Wire
from keyvm.store.records import SandboxRecord, now

router = APIRouter()
NEXT_TOKEN = "X-Next-Token"
PageSize = Annotated[int, Query(ge=1, le=100)]
NextToken = Annotated[str | None, Query(alias="nextToken", pattern=r"^[0-9a-f-]{36}$")]
_PAGE = 200


class _Timeout(Wire):
    timeout: Seconds


class _Connect(making.Size):
    timeout: Seconds = DEFAULT_SECONDS
    memory: bool = True


class _Pause(Wire):
    memory: bool = True
    # A suspend never goes on without the guest's answer.
    require_healthy_guest: bool = False


class _Fork(Wire):
    timeout: Seconds = DEFAULT_SECONDS
    count: int = Field(1, ge=1, le=20)


class _Retention(Wire):
    paused_retention_seconds: Seconds | None


def _describe(record: SandboxRecord, view: WorkspaceView) -> dict[str, Any]:
    return {
        "sandboxID": record.name,
        "templateID": record.template,
        "alias": record.template,
        "clientID": "keyvm",
        "envdVersion": ENVD_VERSION,
        "state": "paused" if record.is_paused else "running",
        "startedAt": record.started_at,
        "endAt": view.updated_at if record.is_paused else record.ends_at,
        "expiresAt": record.ends_at if record.is_paused else None,
        "pausedRetentionSeconds": record.retention_seconds,
        "cpuCount": view.caps.cpu_millis // 1000,
        "memoryMB": view.caps.memory_mib,
        "diskSizeMB": view.caps.disk_gib << 10,
        "metadata": view.labels,
    }


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create_sandbox(
    body: NewSandbox, control: WithKey, idempotency_key: IdempotencyKey = None
) -> object:
    return credentials(control, await making.create(control, body, idempotency_key))


@router.get("/v2/sandboxes")
async def list_sandboxes(
    control: WithKey,
    response: Response,
    metadata: str = "",
    state: Annotated[str, Query(pattern=r"^(running|paused)(,(running|paused))*$")] = "running,paused",
    order: Literal["asc", "desc"] = "desc",
    started_after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    template: str | None = None,
    limit: PageSize = 100,
    cursor: NextToken = None,
) -> object:
    # The SDKs escape each name and value, and then the whole once more.
    labels = {unquote(name): unquote(value) for name, value in parse_qsl(metadata, keep_blank_values=True)}
    query = {"key_prefix": KEY_PREFIX, "labels": json.dumps(labels), "newest_first": order == "desc"}
    listed: list[tuple[str, dict[str, Any]]] = []
    while True:
        place = {"limit": _PAGE} | ({"cursor": cursor} if cursor else {})
        page = await control.client._transport.call(
            Page[WorkspaceView], "GET", "/v1/workspaces", query | place
        )
        for view in page.data:
            record = await control.edge.sandboxes.find(workspace_id=view.id)
            if not record or view.desired_state == "deleted" or template not in (None, record.template):
                continue
            described = _describe(record, view)
            if described["state"] in state and not (started_after and record.started_at < started_after):
                if len(listed) == limit:
                    response.headers[NEXT_TOKEN] = listed[-1][0]
                    return [one for _, one in listed]
                listed.append((view.id, described))
        if not (cursor := page.next_cursor):
            return [one for _, one in listed]


@router.get("/sandboxes/{name}")
async def get_sandbox(name: str, control: WithKey) -> object:
    record, workspace = await control.sandbox(name)
    rules = network.describe(workspace.view.egress)
    on_timeout = "pause" if record.pauses_at_timeout else "kill"
    return _describe(record, workspace.view) | {
        "domain": control.edge.services.exposures.domain,
        "allowInternetAccess": not rules,
        "network": rules | {"allowPublicTraffic": record.is_public},
        "lifecycle": {"onTimeout": on_timeout, "autoResume": record.resumes_on_use},
    }


@router.delete("/sandboxes/{name}", status_code=204)
async def kill_sandbox(name: str, control: WithKey) -> None:
    await (await control.sandbox(name))[1].delete()


@router.post("/sandboxes/{name}/timeout", status_code=204)
async def set_timeout(name: str, body: _Timeout, control: WithKey) -> None:
    def extend(record: SandboxRecord) -> SandboxRecord:
        if record.is_paused:
            raise no_sandbox()
        return running_for(record, body.timeout)

    await control.sandbox(name)
    await control.edge.sandboxes.change(name, extend)


@router.put("/sandboxes/{name}/paused-retention", status_code=204)
async def set_retention(name: str, body: _Retention, control: WithKey) -> None:
    def keep(record: SandboxRecord) -> SandboxRecord:
        record = replace(record, retention_seconds=body.paused_retention_seconds)
        return paused(record) if record.is_paused else record

    await control.sandbox(name)
    await control.edge.sandboxes.change(name, keep)


@router.post("/sandboxes/{name}/connect")
@router.post("/v2/sandboxes/{name}/connect")
async def connect(name: str, body: _Connect, control: WithKey) -> object:
    """Resume the sandbox if it is paused. Its timeout only ever gets longer."""

    def extend(record: SandboxRecord) -> SandboxRecord:
        living = control.edge.services.accounts.keys.living
        record = replace(record, key_ids=list(filter(living, {*record.key_ids, control.key_id})))
        if (
            not record.is_paused
            and record.ends_at
            and record.ends_at > now() + timedelta(seconds=body.timeout)
        ):
            return record
        return running_for(record, body.timeout)

    _, workspace = await control.sandbox(name)
    if not body.memory:
        raise errors.unsupported("A resume that reboots", "Run `keyvm ws upgrade`, which boots it.")
    # With this first, its deadline cannot suspend it again after the resume.
    record = await control.edge.sandboxes.change(name, extend)
    if workspace.view.desired_state != "running" or workspace.view.observed_state != "running":
        await workspace.resume()
    if caps := body.caps():
        await workspace.resize(**caps)
    return credentials(control, record)


@router.post("/sandboxes/{name}/pause", status_code=204)
async def pause(name: str, control: WithKey, body: _Pause | None = None) -> None:
    before, workspace = await control.sandbox(name)
    if body and not body.memory:
        raise errors.unsupported("A pause that drops the memory")
    if before.is_paused:
        raise KeyvmError("conflict", "The sandbox is paused already.", hint="Connect to it to resume it.")
    # With this first, the streams that the suspend cuts do not wake it again.
    await control.edge.sandboxes.change(name, paused)
    try:
        await workspace.suspend()
    except KeyvmError as error:
        await control.edge.sandboxes.change(name, lambda _: before)
        # To the SDKs, 409 means that it was paused already.
        error.status = 500 if error.status == 409 else error.status
        raise


@router.post("/sandboxes/{name}/fork", status_code=201)
async def fork(name: str, control: WithKey, body: _Fork | None = None) -> object:
    body = body or _Fork()
    sandboxes = control.edge.sandboxes
    record, source = await control.sandbox(name)
    like = replace(record, timeout_seconds=body.timeout)
    env = sandboxes.env_of(record)
    copies = await source.fork_many(
        [KEY_PREFIX + sandboxes.new_name() for _ in range(body.count)], wait=False
    )
    results = []
    for made in await asyncio.gather(
        *(making.adopt(control, copy, like, env) for copy in copies), return_exceptions=True
    ):
        if isinstance(made, KeyvmError):
            results.append({"error": {"code": made.status or 500, "message": str(made)}})
        elif isinstance(made, BaseException):
            raise made
        else:
            results.append({"sandbox": credentials(control, made)})
    return results


@router.put("/sandboxes/{name}/network", status_code=204)
async def update_network(name: str, body: network.NetworkUpdate, control: WithKey) -> None:
    _, workspace = await control.sandbox(name)
    await workspace.set_egress(**(body.policy(body.allow_internet_access) or {"mode": "internet"}))


@router.get("/sandboxes/{name}/metrics")
async def get_metrics(name: str, control: WithKey, start: int = 0, end: int | None = None) -> object:
    """Return one sample, of this moment, if that is within the times asked for. keyvm keeps no series."""
    record, workspace = await control.sandbox(name)
    second = int(now().timestamp())
    if record.is_paused or start > second or (end is not None and end < second - 1):
        return []
    # Only a guest that is awake knows its memory and its disk.
    await workspace.commands.running()
    used = await workspace.metrics()
    sample = {
        "timestamp": datetime.fromtimestamp(second, UTC),
        "timestampUnix": second,
        "cpuCount": used.cpu_limit_millis // 1000,
        "cpuUsedPct": min(100 * used.cpu_millis / used.cpu_limit_millis, 100),
        "memUsed": used.memory_used_bytes,
        "memTotal": used.memory_limit_bytes,
        "memCache": 0,
        "diskUsed": used.disk_used_bytes,
        "diskTotal": used.disk_limit_bytes,
    }
    return [] if used.memory_used_bytes is None else [sample]


@router.get("/health", status_code=204)
async def check_health(inside: InSandbox) -> None:
    if (await inside.workspace.refresh()).desired_state == "deleted":
        raise no_sandbox()
