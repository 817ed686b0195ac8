"""Attaching volumes to workspaces, and taking them away."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pydantic import BaseModel

from keyvm.common.errors import KeyvmError
from keyvm.models.mounts import RESERVED
from keyvm.models.volumes import MAX_VOLUMES, Access, NamedVolume
from keyvm.models.volumes import Volumes as Wanted
from keyvm.protocol import methods
from keyvm.protocol.messages import AnyRequest
from keyvm.resources.volumes.catalog import Volumes
from keyvm.runtimes import abilities
from keyvm.store.database import Store
from keyvm.store.records import VolumeRecord, WorkspaceRecord
from keyvm.workspaces import refusals
from keyvm.workspaces.calls.access import ANSWER_SECONDS
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.attachments import Stored
from keyvm.workspaces.config.shapes import invalid
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.record import Edit
from keyvm.workspaces.registry import Loss, Registry
from keyvm.workspaces.requests.lifecycle import Lifecycle

_NAMED_WORKSPACES = 20


class _Count(BaseModel):
    count: int


def new_among(record: WorkspaceRecord, wanted: list[Stored]) -> list[Stored]:
    """Return the volumes that the workspace lacks, or raise KeyvmError if one of them does not fit."""
    has = attachments.attached(record)
    new = []
    for one in wanted:
        path = one["mount_path"]
        same = [other for other in has if other["source"] == one["source"]]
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


async def _count(turn: Turn, request: AnyRequest) -> int:
    """Ask the agent for a number. One that is too old for volumes refuses here."""
    turn.workspace.require_living()
    if turn.workspace.state != "running":
        raise refusals.not_running()
    async with asyncio.timeout(ANSWER_SECONDS):
        agent = await turn.machine.wake()
        return _Count.model_validate((await agent.call(request)).fields).count


async def _change_folders(turn: Turn, edit: Edit, *, needs_boot: bool = False) -> None:
    """Change a machine's folders, which takes a restore. Save first, so that a refusal changes nothing."""
    try:
        await turn.machine.save()
        await turn.workspace.update(edit)
    except KeyvmError:
        await turn.machine.wake_if_running()
        raise
    if needs_boot:
        turn.enter("suspended")
    else:
        await turn.machine.wake()


@dataclass
class VolumeRequests:
    store: Store
    registry: Registry
    volumes: Volumes
    lifecycle: Lifecycle

    def entry(self, volume: VolumeRecord, mount_path: str, mode: Access) -> Stored:
        if volume.deleted_at:
            raise KeyvmError(
                "conflict", "The volume is deleted.", reason="volume_deleted", hint="Use another."
            )
        folder = self.volumes.files_of(volume).relative_to(self.registry.machines.parent)
        return attachments.make("volume", volume.id, volume.name, folder, mount_path, mode)

    def entries(self, organization_id: str, project_id: str, wanted: Wanted) -> list[Stored]:
        named = {path: NamedVolume(name=one) if isinstance(one, str) else one for path, one in wanted.items()}
        return [
            self.entry(self.volumes.named(organization_id, project_id, one.name), path, one.mode)
            for path, one in named.items()
        ]

    async def _resume(self, workspace: WorkspaceController) -> None:
        if failure := await self.lifecycle.ensure_running(workspace):
            raise failure

    async def attach(self, workspace: WorkspaceController, wanted: list[Stored]) -> None:
        """Attach volumes. If that needs a boot, leave the workspace suspended for the caller to resume."""

        def with_volumes(record: WorkspaceRecord) -> WorkspaceRecord:
            return replace(record, attachments=record.attachments + new_among(record, wanted))

        async def attach(turn: Turn) -> None:
            processes = await _count(turn, methods.SERVICES_OTHERS({"kill": False}))
            needs_boot = not workspace.runtime.blueprint_of(workspace.folder).shares_folders
            if needs_boot and processes:
                raise KeyvmError(
                    "conflict",
                    f"A workspace's first volume needs a boot, which would end {processes} processes.",
                    reason="attach_needs_boot",
                    hint="End them first, or give the volumes when you open a new key.",
                )
            await _change_folders(turn, with_volumes, needs_boot=needs_boot)

        if new_among(workspace.record, wanted):
            await self._resume(workspace)
            abilities.require(workspace.record.runtime, "volumes")
            await workspace.run(attach)

    async def detach(self, workspace: WorkspaceController, volume_id: str) -> Stored:
        found = [one for one in workspace.record.attachments if one["source"] == volume_id]
        if not found:
            message = "That volume is not attached."
            raise KeyvmError("not_found", message, reason="attachment_not_found", hint="List its volumes.")

        async def detach(turn: Turn) -> None:
            if await _count(turn, methods.VOLUMES_IN_USE({"mount_path": found[-1]["mount_path"]})):
                message = f"A process has a file or its working folder in {found[-1]['mount_path']}."
                raise KeyvmError("conflict", message, reason="volume_busy", hint="End it first.")
            await _change_folders(turn, lambda record: attachments.detached(record, [volume_id]))

        if found[-1]["state"] == "attached":
            await self._resume(workspace)
            await workspace.run(detach)
        return found[-1] | {"state": "detached"}

    async def users_of(self, volume: VolumeRecord) -> list[WorkspaceController]:
        """Return the workspaces that have the volume, or have had it since their last boot."""
        stored = await self.store.living_workspaces_that_mention("attachments", volume.id)
        return [self.registry.load(one) for one in stored if one.purpose != "scratch"]

    async def delete(
        self, volume: VolumeRecord, force: bool, may_name: Callable[[WorkspaceRecord], bool]
    ) -> None:
        users = await self.users_of(volume)
        held = [
            user.record
            for user in users
            if any(one["source"] == volume.id for one in attachments.attached(user.record))
        ]
        if held and not force:
            named = [one.key for one in held if may_name(one)][:_NAMED_WORKSPACES]
            rest = len(held) - len(named)
            others = [f"{rest} {'more' if named else 'of other projects or people'}"] if rest else []
            raise KeyvmError(
                "conflict",
                f"These workspaces have the volume: {', '.join([*named, *others])}.",
                reason="volume_in_use",
                hint="Detach it or delete them, or use force.",
                details={"workspace_keys": named},
            )
        await self.volumes.delete(volume, partial(self.registry.deprive, held, Loss(volume_id=volume.id)))
