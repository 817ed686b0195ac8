"""Making sandboxes: from a template, or as copies of a sandbox or a snapshot."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any

import anyio
from pydantic import Field

from keyvm.client import AsyncWorkspace
from keyvm.common.errors import KeyvmError
from keyvm.features.sandboxes.service import running_for
from keyvm.features.sandboxes.visitors import may_be_public
from keyvm.models.commands import Argument, EnvName
from keyvm.server.e2b.context import Control
from keyvm.server.e2b.errors import unsupported
from keyvm.server.e2b.network import Network
from keyvm.server.e2b.wire import ENVD_VERSION, Wire
from keyvm.store.records import SandboxRecord, new_id, now

KEY_PREFIX = "e2b/"
DEFAULT_SECONDS = 300
_START_SECONDS = 3600
# These are the templates and the image from which E2B's SDKs start unless they are told otherwise.
DEFAULT_TEMPLATES = ("base", "code-interpreter-v1", "e2bdev/base")
Seconds = Annotated[int, Field(ge=0, le=366 * 86_400)]


class _Switch(Wire):
    enabled: bool


class Size(Wire):
    cpu_count: Annotated[int, Field(ge=1, le=1024)] | None = None
    memory_mb: Annotated[int, Field(ge=1, le=1 << 30)] | None = Field(None, alias="memoryMB")

    def caps(self) -> dict[str, Any]:
        given = {"cpu_millis": self.cpu_count and self.cpu_count * 1000, "memory_mib": self.memory_mb}
        return {name: value for name, value in given.items() if value}


class NewSandbox(Size):
    template: str = Field(alias="templateID", min_length=1, max_length=128)
    timeout: Seconds = DEFAULT_SECONDS
    metadata: dict[str, str] | None = None
    env_vars: Annotated[dict[EnvName, Argument], Field(max_length=4096)] | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _Switch | None = None
    paused_retention_seconds: Seconds | None = None
    allow_internet_access: bool | None = None
    network: Network | None = None
    # Commands and files always need the sandbox's token, which the SDKs send whenever they have one.
    secure: bool | None = None
    mcp: object = None
    iam: object = None
    volume_mounts: object = None


def without_tag(template: str) -> str:
    name, _, tag = template.partition(":")
    if tag not in ("", "default", "latest"):
        raise unsupported("A template's tag", "Name a version, as in NAME@3.")
    return name


def slug_of(template: str) -> str:
    return "default" if (name := without_tag(template)) in DEFAULT_TEMPLATES else name


def credentials(control: Control, record: SandboxRecord) -> dict[str, Any]:
    token = control.edge.sandboxes.token
    return {
        "sandboxID": record.name,
        "templateID": record.template,
        "clientID": "keyvm",
        "envdVersion": ENVD_VERSION,
        "domain": control.edge.services.exposures.domain,
        "envdAccessToken": token("access", record.name, control.key_id),
        "trafficAccessToken": token("traffic", record.name, control.key_id),
    }


@contextlib.asynccontextmanager
async def deleted_on_failure(workspace: AsyncWorkspace) -> AsyncIterator[None]:
    """The caller never learns the id of what could not be made, and so could not delete it."""
    try:
        yield
    except BaseException:
        with anyio.CancelScope(shield=True), contextlib.suppress(KeyvmError):
            await workspace.delete(wait=False)
        raise


async def _until_started(control: Control, workspace: AsyncWorkspace) -> None:
    if workspace.operation and workspace.operation.state != "succeeded":
        await control.client.wait_for_operation(workspace.operation.id)


async def adopt(
    control: Control, workspace: AsyncWorkspace, like: SandboxRecord, env: dict[str, str]
) -> SandboxRecord:
    """Make a sandbox of a starting workspace. Its record comes first, so that a crash leaves a deadline."""
    sandboxes = control.edge.sandboxes
    fresh = {"id": new_id(), "created_at": now(), "started_at": now(), "key_ids": [control.key_id]}
    name = workspace.key.rpartition("/")[2]
    record = replace(like, name=name, workspace_id=workspace.id, **fresh)  # type: ignore[arg-type]
    seconds = record.timeout_seconds
    async with deleted_on_failure(workspace):
        # A first start may build the template, which must not use up a short timeout.
        record = await sandboxes.add(running_for(record, seconds + _START_SECONDS), env)
        await _until_started(control, workspace)
        control.edge.workspaces[control.key_id, workspace.id] = workspace
        return await sandboxes.change(name, lambda one: running_for(one, seconds))


async def find_snapshots(control: Control, id_or_name: str) -> list[SandboxRecord]:
    """Return the snapshots with this id or name, newest first."""
    find = control.edge.sandboxes.find_all
    name = without_tag(id_or_name)
    found = await find(project_id=control.project_id, alias=name)
    found = found or await find(project_id=control.project_id, name=name)
    return sorted((one for one in found if one.snapshot_of), key=lambda one: one.id, reverse=True)


def _settings(control: Control, body: NewSandbox) -> SandboxRecord:
    for field in ("mcp", "iam", "volume_mounts"):
        if getattr(body, field):
            raise unsupported(field)
    if not body.auto_pause_memory:
        raise unsupported("A pause that drops the memory")
    is_public = body.network.allow_public_traffic if body.network else None
    if is_public and not may_be_public(control.edge.settings):
        message = "The operator has not allowed public ports."
        hint = "Leave allowPublicTraffic out, and send the traffic token. Or ask for KEYVM_E2B_PUBLIC_PORTS."
        raise KeyvmError("forbidden", message, hint=hint)
    return SandboxRecord(
        name="",
        workspace_id="",
        project_id=control.project_id,
        template=without_tag(body.template),
        is_public=is_public is not False and may_be_public(control.edge.settings),
        timeout_seconds=body.timeout,
        pauses_at_timeout=body.auto_pause,
        resumes_on_use=bool(body.auto_resume and body.auto_resume.enabled),
        retention_seconds=body.paused_retention_seconds,
    )


async def create(control: Control, body: NewSandbox, idempotency_key: str | None) -> SandboxRecord:
    sandboxes = control.edge.sandboxes
    like = _settings(control, body)
    egress = (body.network or Network()).policy(body.allow_internet_access)
    name = sandboxes.new_name(
        idempotency_key and f"{control.key_id} {idempotency_key} {body.model_dump_json()}"
    )
    async with control.edge.locks.setdefault(name, asyncio.Lock()):
        if idempotency_key and (earlier := await sandboxes.find(name=name)):
            return earlier
        env = body.env_vars or {}
        labels = body.metadata or {}
        if like.template not in DEFAULT_TEMPLATES and (
            snapshots := await find_snapshots(control, like.template)
        ):
            source = await control.client.get_by_id(snapshots[0].workspace_id)
            env = sandboxes.env_of(snapshots[0]) | env
            workspace = await source.fork(KEY_PREFIX + name, labels=labels, wait=False, **body.caps())
            if egress:
                async with deleted_on_failure(workspace):
                    await workspace.set_egress(**egress)
        else:
            workspace = await control.client.open(
                KEY_PREFIX + name,
                template=slug_of(body.template),
                labels=labels,
                egress=egress,
                lifetime="persistent",
                wait=False,
                **body.caps(),
            )
            if not workspace.created:
                message = f"The workspace {workspace.key} exists, and is no sandbox."
                raise KeyvmError("conflict", message, hint="Use another idempotency key.")
        return await adopt(control, workspace, like, env)
