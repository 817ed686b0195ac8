"""The operator's routes for exports, imports and backups. Each answers when it is done."""

from fastapi import APIRouter

from keyvm.models.storage import Imported, ImportRequest, PathRequest, Written
from keyvm.server.api.context import InProject
from keyvm.workspaces.requests.open import Opener

router = APIRouter(prefix="/v1", tags=["moving"])


@router.post("/workspaces/{workspace_id}/export")
async def export_workspace(workspace_id: str, body: PathRequest, control: InProject) -> Written:
    """Write its files, memory and checkpoints to a new file. The workspace stays as it is."""
    control.require_operator("export")
    return await control.services.backups.export(await control.workspace(workspace_id, None), body.path)


@router.post("/workspaces/import", status_code=201)
async def import_workspace(body: ImportRequest, control: InProject) -> Imported:
    control.require_operator("import")
    opener = Opener(control.clearance)
    workspace, left_out = await control.services.backups.import_workspace(opener, body.path, body.key)
    control.trail.target(workspace.id, workspace.record.key)
    return Imported(workspace=control.view(workspace), left_out=left_out)


@router.post("/storage/backup")
async def back_up(body: PathRequest, control: InProject) -> Written:
    """Copy the home to a new folder, while its workspaces run."""
    control.require_operator("take a backup")
    control.trail.target(None, body.path[:500])
    return await control.services.backups.back_up(body.path)
