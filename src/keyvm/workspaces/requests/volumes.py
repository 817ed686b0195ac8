"""Attaching volumes to workspaces, and taking them away."""

import asyncio
from dataclasses import replace
from functools import partial

from pydantic import BaseModel

from keyvm.errors import KeyvmError
from keyvm.models.mounts import RESERVED
from keyvm.models.volumes import MAX_VOLUMES, Access, NamedVolume
from keyvm.models.volumes import Volumes as Wanted
from keyvm.protocol.messages import Fields
from keyvm.runtimes import abilities
from keyvm.store.database import Store
from keyvm.store.records import VolumeRecord, WorkspaceRecord
from keyvm.volumes.catalog import Volumes
from keyvm.workspaces import refusals
from keyvm.workspaces.calls.access import ANSWER_SECONDS
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.attachments import Stored
from keyvm.workspaces.config.shapes import invalid
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.driver import Power
from keyvm.workspaces.registry import Loss, Registry
from keyvm.workspaces.requests.lifecycle import Lifecycle


class _Count(BaseModel):
    count: int


def new_among(record: WorkspaceRecord, wanted: list[Stored]) -> list[Stored]:
    """Those that it does not have yet. Raises KeyvmError if one of them does not fit."""
    has, new = attachments.attached(record), []
    for one in wanted:
        path, same = one["mount_path"], [other for other in has if other["source"] == one["source"]]
        if same and (same[0]["mount_path"], same[0]["mode"]) == (path, one["mode"]):
            continue
        if same:
            message = f"The volume {one['name']} is at {same[0]['mount_path']} already, {same[0]['mode']}."
            raise KeyvmError("conflict", message, reason="already_attached", hint="Detach it first.")
        taken = [*RESERVED, *(other["mount_path"] for other in has)]
        for other in (*taken, *(mount["guest_path"] for mount in record.mounts)):
            if attachments.overlap(path, other):
                raise invalid(
                    "mount_path", "invalid_mount", f"{path} overlaps {other}.", "Choose another path."
                )
        has.append(one)
        new.append(one)
    is_over = sum(one["kind"] == "volume" for one in has) > MAX_VOLUMES
    if new and (is_over or len(record.attachments) + len(new) > attachments.MAX_PLACES):
        message = (
            f"A workspace may have {MAX_VOLUMES} volumes, and {attachments.MAX_PLACES} between two boots."
        )
        raise KeyvmError(
            "conflict", message, reason="attachment_limit", hint="Detach one, or open a new key."
        )
    return new


class Attaching:
    def __init__(
        self,
        store: Store,
        registry: Registry,
        volumes: Volumes,
        power: Power,
        lifecycle: Lifecycle,
    ) -> None:
        self._store = store
        self._registry = registry
        self._volumes = volumes
        self._power = power
        self._lifecycle = lifecycle

    def entry(self, volume: VolumeRecord, mount_path: str, mode: Access) -> Stored:
        if volume.deleted_at:
            raise KeyvmError(
                "conflict", "The volume is deleted.", reason="volume_deleted", hint="Use another."
            )
        folder = self._volumes.files_of(volume).relative_to(self._registry.machines.parent)
        return attachments.make("volume", volume.id, volume.name, folder, mount_path, mode)

    def entries(self, organization_id: str, project_id: str, wanted: Wanted) -> list[Stored]:
        named = {path: NamedVolume(name=one) if isinstance(one, str) else one for path, one in wanted.items()}
        return [
            self.entry(self._volumes.named(organization_id, project_id, one.name), path, one.mode)
            for path, one in named.items()
        ]

    async def _resume(self, workspace: Workspace) -> None:
        if operation := (await self._lifecycle.resume(workspace, None)).operation:
            await operation.require_success()

    async def _count(self, workspace: Workspace, method: str, fields: Fields) -> int:
        """The caller holds the lock. An agent that is too old for volumes refuses here."""
        refusals.require_living(workspace)
        if workspace.state != "running":
            raise refusals.not_running()
        await workspace.keeping.bring(workspace)
        async with asyncio.timeout(ANSWER_SECONDS):
            return _Count.model_validate(
                (await (await self._power.wake(workspace)).call(method, fields)).fields
            ).count

    async def attach(self, workspace: Workspace, wanted: list[Stored]) -> None:
        """If it lacks the device for folders it is left suspended, and the caller's resume boots it."""
        if not new_among(workspace.record, wanted):
            return
        await self._resume(workspace)
        abilities.require(workspace.record.runtime, "volumes")
        async with workspace.lock:
            processes = await self._count(workspace, "services.others", {"kill": False})
            needs_boot = not workspace.runtime.blueprint_of(workspace.folder).shares_folders
            if needs_boot and processes:
                raise KeyvmError(
                    "conflict",
                    f"A workspace's first volume needs a boot, which would end {processes} processes.",
                    reason="attach_needs_boot",
                    hint="End them first, or give the volumes when you open a new key.",
                )
            if needs_boot:
                await self._power.save(workspace)
            await workspace.update(
                lambda record: replace(record, attachments=record.attachments + new_among(record, wanted))
            )
            if needs_boot:
                workspace.enter("suspended")
            else:
                await self._power.wake(workspace)

    async def detach(self, workspace: Workspace, volume_id: str) -> Stored:
        found = [one for one in workspace.record.attachments if one["source"] == volume_id]
        if not found:
            message = "That volume is not attached."
            raise KeyvmError("not_found", message, reason="attachment_not_found", hint="List its volumes.")
        if found[-1]["state"] == "attached":
            await self._resume(workspace)
            async with workspace.lock:
                if await self._count(workspace, "volumes.in_use", {"mount_path": found[-1]["mount_path"]}):
                    message = f"A process has a file or its working folder in {found[-1]['mount_path']}."
                    raise KeyvmError("conflict", message, reason="volume_busy", hint="End it first.")
                await workspace.update(lambda record: attachments.detached(record, [volume_id]))
                await self._power.wake(workspace)
        return found[-1] | {"state": "detached"}

    async def users_of(self, volume: VolumeRecord) -> list[Workspace]:
        """Those that have it, or have had it since their last boot."""
        stored = await self._store.living_workspaces_that_mention("attachments", volume.id)
        return [self._registry.load(one) for one in stored if one.purpose != "scratch"]

    async def delete(self, volume: VolumeRecord, force: bool) -> None:
        users = await self.users_of(volume)
        held = [
            user.record
            for user in users
            if any(one["source"] == volume.id for one in attachments.attached(user.record))
        ]
        if held and not force:
            raise KeyvmError(
                "conflict",
                f"The volume is attached to {len(held)} workspaces.",
                reason="volume_in_use",
                hint="Detach it or delete them, or use force.",
            )
        await self._volumes.delete(volume, partial(self._registry.deprive, held, Loss(volume_id=volume.id)))
