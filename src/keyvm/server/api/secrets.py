"""Control-plane routes for secrets, and for what a workspace's commands get."""

from fastapi import APIRouter

from keyvm.common.errors import KeyvmError
from keyvm.models.base import Page
from keyvm.models.secrets import (
    Binding,
    BindingRequest,
    Rotation,
    Secret,
    SecretChange,
    SecretRequest,
    SecretValue,
    SecretVersion,
)
from keyvm.models.workspaces import InputsReply
from keyvm.server.api.context import Control, Cursor, IdempotencyKey, InProject, Limit
from keyvm.server.api.replies import page_of
from keyvm.workspaces.requests.clearance import host_folders_refusal

router = APIRouter(prefix="/v1", tags=["secrets"])


def _view(record: object) -> Secret:
    return Secret.model_validate(record, from_attributes=True)


async def _require_may_change(control: Control, secret_id: str) -> None:
    secret = await control.workspaces.secrets.get(control.project_id, secret_id)
    control.trail.target(secret.id, secret.name)
    control.clearance.require_may_manage_secrets()
    if not control.clearance.has_host_folders and any(
        one.mounts for one in await control.workspaces.environment.holders_of(secret)
    ):
        message = "This secret is a variable of a workspace that has the operator's folders."
        raise host_folders_refusal(message, "Ask the operator to change it.")


@router.post("/projects/{project_id}/secrets", status_code=201)
async def create_secret(
    project_id: str, body: SecretRequest, control: InProject, idempotency_key: IdempotencyKey = None
) -> Secret:
    control.require_own_project(project_id)
    control.trail.target(None, body.name)
    control.clearance.require_may_manage_secrets()
    return _view(
        await control.workspaces.secrets.create(project_id, body, await control.mark(idempotency_key))
    )


@router.get("/projects/{project_id}/secrets", response_model=Page[Secret])
async def list_secrets(
    project_id: str,
    control: InProject,
    include_deleted: bool = False,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> object:
    control.require_own_project(project_id)
    found = await control.workspaces.secrets.page(project_id, cursor, limit + 1, include_deleted)
    return page_of(list(map(_view, found)), limit)


@router.get("/secrets/{secret_id}")
async def get_secret(secret_id: str, control: InProject) -> Secret:
    return _view(await control.workspaces.secrets.get(control.project_id, secret_id))


@router.patch("/secrets/{secret_id}")
async def change_secret(secret_id: str, body: SecretChange, control: InProject) -> Secret:
    """Change the given fields of the secret."""
    await _require_may_change(control, secret_id)
    return _view(await control.workspaces.secrets.change(control.project_id, secret_id, body))


@router.delete("/secrets/{secret_id}", status_code=204)
async def delete_secret(secret_id: str, control: InProject) -> None:
    await _require_may_change(control, secret_id)
    await control.workspaces.environment.delete_secret(control.project_id, secret_id)


@router.post("/secrets/{secret_id}/versions", status_code=201)
async def rotate_secret(
    secret_id: str, body: SecretValue, control: InProject, idempotency_key: IdempotencyKey = None
) -> Rotation:
    await _require_may_change(control, secret_id)
    mark = await control.mark(idempotency_key)
    secret, version = await control.workspaces.secrets.rotate(control.project_id, secret_id, body.value, mark)
    return Rotation(secret=_view(secret), version=SecretVersion.model_validate(version, from_attributes=True))


@router.get("/secrets/{secret_id}/versions", response_model=Page[SecretVersion])
async def list_secret_versions(
    secret_id: str, control: InProject, limit: Limit = 50, cursor: Cursor = None
) -> object:
    secrets = control.workspaces.secrets
    found = await secrets.versions(await secrets.get(control.project_id, secret_id), cursor, limit + 1)
    views = [SecretVersion.model_validate(one, from_attributes=True) for one in found]
    return page_of(views, limit)


@router.api_route("/organizations/{_}/secrets", methods=["GET", "POST"], include_in_schema=False)
@router.get("/secrets/{_}/access-events", include_in_schema=False)
async def refuse_to_a_key(_: str) -> None:
    raise KeyvmError("forbidden", "API keys cannot perform this action.", hint="Use the project's secrets.")


@router.get("/workspaces/{workspace_id}/secrets")
async def get_binding(workspace_id: str, control: InProject) -> Binding:
    return control.workspaces.secrets.binding((await control.workspace(workspace_id, None)).record)


@router.put("/workspaces/{workspace_id}/secrets")
async def set_binding(workspace_id: str, body: BindingRequest, control: InProject) -> Binding:
    """Bind secrets to the workspace, for the commands and terminals that start from now on."""
    workspace = await control.workspace(workspace_id, None)
    workspace.require_living()
    return await control.workspaces.environment.bind(workspace, body.names, control.clearance)


@router.get("/workspaces/{workspace_id}/inputs")
async def get_inputs(workspace_id: str, control: InProject) -> InputsReply:
    return InputsReply(inputs=(await control.workspace(workspace_id, None)).record.inputs)
