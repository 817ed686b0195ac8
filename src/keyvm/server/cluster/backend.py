"""The workspace backend of a cluster's node, which knows where files are and who owns them."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import HostLost, OperationResult
from keyvm.server.cluster.database import commands
from keyvm.server.cluster.parts import Parts
from keyvm.server.cluster.storage import download, upload
from keyvm.store.records import BuildRecord, CheckpointRecord
from keyvm.workspaces.backend import Backend, MovedError
from keyvm.workspaces.controller import WorkspaceController

_UPLOAD_AGAIN_SECONDS = 2
_log = logging.getLogger(__name__)


def _notice(loss: HostLost, result: OperationResult) -> str:
    if not loss.state_as_of:
        kept = "It was resumed from its own disk"
        return f"The workspace's host failed. {result.notice or f'{kept}, with its processes.'}"
    processes = "Its processes go on from there." if result.memory_restored else "No process survived."
    return (
        f"The workspace's host failed. It is back as it was at {loss.state_as_of:%Y-%m-%dT%H:%M:%SZ}, and "
        f"later changes are gone: check the files that you changed since. {processes}"
    )


def _save_log(log: Path, content: bytes) -> None:
    """Write the log under another name first, so that a request beside this one never reads half of it."""
    log.parent.mkdir(exist_ok=True)
    (draft := log.with_suffix(f".{uuid.uuid4().hex}")).write_bytes(content)
    draft.replace(log)


class NodeBackend(Backend):
    # An early copy or a merge orders a disk's blocks anew, so it would share no chunk with the bucket's.
    keeps_disks = False

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @property
    def has_lease(self) -> bool:
        return self._parts.members.has_lease

    def require_owner(self, workspace: WorkspaceController) -> None:
        self._parts.require_owned(workspace)

    async def download(self, workspace: WorkspaceController) -> None:
        await download.download_workspace(self._parts, self._parts.require_owned(workspace))

    async def download_images(self, names: Iterable[str]) -> None:
        await self._parts.images.download(names)

    async def upload_image(self, name: str) -> None:
        await self._parts.images.publish([name])

    async def make_durable(self, workspace: WorkspaceController) -> bool:
        """Upload the saved workspace, retrying for as long as the bucket or the database is away."""
        owned = self._parts.require_owned(workspace)
        if workspace.is_remote:
            return owned.placement.is_current
        starts = owned.starts
        if not await super().make_durable(workspace):
            return False
        while owned.starts == starts:
            try:
                return await upload.upload_at_rest(self._parts, owned)
            except KeyvmError as error:
                if workspace.state == "deleted":
                    break
                self._parts.require_owned(workspace)
                _log.warning("an upload failed: %s", error, extra={"fields": {"workspace_id": workspace.id}})
                await asyncio.sleep(_UPLOAD_AGAIN_SECONDS)
        return False

    async def upload(
        self, workspace: WorkspaceController, checkpoint: CheckpointRecord | None = None
    ) -> None:
        owned = self._parts.require_owned(workspace)
        if checkpoint:
            await upload.upload_checkpoint(self._parts, owned, checkpoint.id)
        elif workspace.folder.exists():
            await upload.upload_at_rest(self._parts, owned)

    def has_unreported_loss(self, workspace: WorkspaceController) -> bool:
        return bool(self._parts.require_owned(workspace).placement.lost_at)

    async def note_start(self, workspace: WorkspaceController, result: OperationResult) -> None:
        owned = self._parts.require_owned(workspace)
        await commands.settle(self._parts, owned)
        if lost_at := (placement := owned.placement).lost_at:
            as_of = placement.restored_as_of
            result.host_lost = HostLost(
                detected_at=lost_at, restored_from="checkpoint" if as_of else "disk", state_as_of=as_of
            )
            result.notice = _notice(result.host_lost, result)
            await workspace.update(lambda record: replace(record, notice=result.notice))
            await self._parts.placements.change(placement, lost_at=None, restored_as_of=None)

    async def note_command(self, workspace: WorkspaceController, session_id: str) -> None:
        if workspace.record.purpose != "scratch":
            await commands.note(self._parts, self._parts.require_owned(workspace), session_id)

    def claim_build(self, build: BuildRecord) -> BuildRecord | None:
        members = self._parts.members
        me = self._parts.me
        node_id = build.request.get("node", me)
        if node_id == me or (node_id not in members.nodes and members.keeper == me):
            return replace(build, request=build.request | {"node": me})
        return None

    async def download_log(self, build: BuildRecord, log: Path) -> None:
        node_id = build.request.get("node")
        if node_id != self._parts.me and node_id in self._parts.members.nodes:
            raise MovedError(node_id)
        if build.completed_at and not log.exists():
            with contextlib.suppress(KeyvmError):
                content = await asyncio.to_thread(self._parts.bucket.get, f"build-logs/{log.name}")
                await asyncio.to_thread(_save_log, log, content)

    async def upload_log(self, log: Path) -> None:
        with contextlib.suppress(KeyvmError):
            await asyncio.to_thread(self._parts.bucket.put, f"build-logs/{log.name}", log)
