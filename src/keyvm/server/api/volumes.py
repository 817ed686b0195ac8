"""Control-plane routes for volumes."""

from fastapi import APIRouter

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.volumes import (
    Attachment,
    AttachRequest,
    Volume,
    VolumeOpenRequest,
    VolumeReply,
    VolumeRequest,
)
from keyvm.models.workspaces import AttachmentReply
from keyvm.resources.volumes.catalog import volume_view
from keyvm.server.api.context import Control, Cursor, IdempotencyKey, InProject, Limit
from keyvm.server.api.replies import page_after
from keyvm.workspaces.config import attachments
from keyvm.workspaces.views import operation_view

router = APIRouter(prefix="/v1", tags=["volumes"])
_VOLUMES = "/projects/{project_id}/volumes"


async def _open(
    control: Control, project_id: str, body: VolumeOpenRequest | VolumeRequest, key: str | None
) -> VolumeReply:
    control.require_own_project(project_id)
    volume = await control.workspaces.volumes.open(
        control.organization_id, project_id, body, await control.mark(key)
    )
    control.trail.target(volume.id, volume.name)
    return VolumeReply(volume=volume_view(volume))


@router.post(_VOLUMES + "/open")
async def open_volume(
    project_id: str, body: VolumeOpenRequest, control: InProject, idempotency_key: IdempotencyKey = None
) -> VolumeReply:
    """Create a volume, or find it by its name."""
    return await _open(control, project_id, body, idempotency_key)


@router.post(_VOLUMES, status_code=201)
async def create_volume(
    project_id: str, body: VolumeRequest, control: InProject, idempotency_key: IdempotencyKey = None
) -> VolumeReply:
    return await _open(control, project_id, body, idempotency_key)


@router.get(_VOLUMES, response_model=Page[Volume])
async def list_volumes(
    project_id: str,
    control: InProject,
    include_org_shared: bool = False,
    include_deleted: bool = False,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> object:
    control.require_own_project(project_id)
    found = control.workspaces.volumes.visible(control.organization_id, project_id, shared=include_org_shared)
    return page_after(
        [volume_view(one) for one in found if include_deleted or not one.deleted_at], cursor, limit
    )


@router.get(_VOLUMES + "/{volume_id}")
async def get_volume(project_id: str, volume_id: str, control: InProject) -> Volume:
    """Return the volume, with its use measured now."""
    control.require_own_project(project_id)
    volume = control.workspaces.volumes.get(control.organization_id, project_id, volume_id)
    await control.workspaces.volumes.locator.require_not_elsewhere(volume.id)
    return volume_view(await control.workspaces.volumes.measure(volume.id))


@router.delete(_VOLUMES + "/{volume_id}")
async def delete_volume(
    project_id: str, volume_id: str, control: InProject, force: bool = False, confirm_name: str | None = None
) -> VolumeReply:
    """Delete the volume: with `force` and its name, even if attached. Repeating this is harmless."""
    control.require_own_project(project_id)
    volume = control.workspaces.volumes.get(control.organization_id, project_id, volume_id)
    control.trail.target(volume.id, volume.name)
    control.require_own_project(volume.project_id)
    if confirm_name != volume.name and (force or confirm_name):
        hint = "Give the volume's name in confirm_name."
        raise KeyvmError(
            "validation_failed", "That is not confirmed.", reason="confirm_name_mismatch", hint=hint
        )
    await control.workspaces.volumes.locator.require_not_elsewhere(volume.id)
    await control.workspaces.attachments.delete(
        volume, force, lambda one: one.project_id == project_id and control.clearance.sees(one)
    )
    return VolumeReply(volume=volume_view(control.workspaces.volumes.by_id[volume.id]))


@router.get(_VOLUMES + "/{volume_id}/attachments", response_model=Page[Attachment])
async def list_volume_attachments(
    project_id: str,
    volume_id: str,
    control: InProject,
    include_detached: bool = False,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> object:
    control.require_own_project(project_id)
    volume = control.workspaces.volumes.get(control.organization_id, project_id, volume_id)
    users = (one.record for one in await control.workspaces.attachments.users_of(volume))
    views = (
        view
        for user in users
        if user.project_id == project_id
        for view in attachments.volume_views(user, include_detached)
    )
    return page_after([view for view in views if view.volume_id == volume_id], cursor, limit)


@router.get("/workspaces/{workspace_id}/volumes", response_model=Page[Attachment])
async def list_attachments(
    workspace_id: str,
    control: InProject,
    include_detached: bool = False,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> object:
    """List the workspace's volumes. Detached ones are known until its next boot."""
    record = (await control.workspace(workspace_id, None)).record
    return page_after(attachments.volume_views(record, include_detached), cursor, limit)


@router.post("/workspaces/{workspace_id}/volumes")
async def attach_volume(workspace_id: str, body: AttachRequest, control: InProject) -> AttachmentReply:
    """Attach a volume, and resume the workspace. Repeating this is harmless."""
    workspaces = control.workspaces
    workspace = await control.workspace(workspace_id)
    workspace.require_living()
    volume = workspaces.volumes.get(control.organization_id, control.project_id, body.volume_id)
    await workspaces.attachments.attach(
        workspace, [workspaces.attachments.entry(volume, body.mount_path, body.mode)]
    )
    view = next(one for one in attachments.volume_views(workspace.record) if one.volume_id == volume.id)
    boot = await workspaces.lifecycle.resume(workspace, None)
    return AttachmentReply(attachment=view, operation=operation_view(boot.operation))


@router.delete("/workspaces/{workspace_id}/volumes/{volume_id}")
async def detach_volume(workspace_id: str, volume_id: str, control: InProject) -> AttachmentReply:
    workspace = await control.workspace(workspace_id)
    workspace.require_living()
    detached = await control.workspaces.attachments.detach(workspace, volume_id)
    return AttachmentReply(attachment=attachments.view(workspace.record, detached))
