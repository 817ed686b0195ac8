"""Control-plane routes for workspaces and operations."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import TypeAdapter, ValidationError

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.tokens import granted_tools
from keyvm.models.accounts import AgentSession, TokenRequest, ToolToken
from keyvm.models.base import Page
from keyvm.models.sizes import ResizeReply, ResizeRequest
from keyvm.models.workspaces import (
    DesiredState,
    ForkManyReply,
    ForkManyRequest,
    ForkRequest,
    LifecycleReply,
    Lifetime,
    OpenRequest,
    State,
    SuspendOptions,
    SuspendWhenIdleReply,
    SuspendWhenIdleRequest,
    WorkspaceView,
)
from keyvm.server.api.context import Control, Cursor, Hold, IdempotencyKey, InProject, Limit
from keyvm.server.api.replies import ACCEPTED, Submit, page_of, reply_to
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.requests.open import Opener
from keyvm.workspaces.views import operation_view

router = APIRouter(prefix="/v1", tags=["workspaces"])
_LABELS = TypeAdapter(dict[str, str])


@router.post("/workspaces/open", responses=ACCEPTED)
async def open_workspace(body: OpenRequest, control: InProject, submit: Submit) -> LifecycleReply:
    """Create the key's workspace, or reconnect to it and resume it. This never resets it."""
    control.require_own_project(body.project_id)
    opens = control.workspaces.opens
    project_id = control.caller.project_id
    model = await opens.find_model(project_id, body.like) if body.like else None
    if model:
        control.require_clearance(model)
    if body.image or body.mounts or (model and (model.record.image or model.record.mounts)):
        control.require_operator("use images and host folders")
    if body.image:
        control.clearance.require_may_pull()
    granted_tools(control.caller, body)
    is_alone = body.replace_mounts and await control.services.accounts.is_operator_alone(project_id)
    opener = Opener(control.clearance, is_alone=is_alone)
    reply = await submit(lambda attempt: opens.open(opener, body, model, attempt), body)
    if body.template and not reply.created:
        reply.notice = opens.explain_other_template(control.organization_id, body.template, reply.workspace)
    return reply


@router.get("/workspaces", response_model=Page[WorkspaceView])
async def list_workspaces(
    control: InProject,
    key: str | None = None,
    key_prefix: str = "",
    state: State | None = None,
    desired_state: DesiredState | None = None,
    labels: Annotated[str, Query(description="A JSON object; all of it must match")] = "{}",
    project_id: str | None = None,
    include_deleted: bool = False,
    lifetime: Lifetime | Literal["any"] = "persistent",
    purpose: Literal["standard", "template_draft", "template_test", "any"] = "standard",
    newest_first: bool = False,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> object:
    control.require_own_project(project_id)
    try:
        wanted_labels = _LABELS.validate_json(labels)
    except ValidationError:
        raise KeyvmError(
            "validation_failed",
            "labels must be a JSON object of strings.",
            hint='For example {"team": "web"}.',
            details={"field": "labels"},
        ) from None
    equal = _given(project_id=control.caller.project_id, key=key, desired_state=desired_state)
    if lifetime != "any":
        equal["lifetime"] = lifetime
    if purpose != "any":
        equal["purpose"] = purpose
    if not include_deleted and "deleted" not in (state, desired_state):
        equal["deleted_at"] = None
    found = await control.workspaces.registry.page(
        after=cursor,
        limit=limit + 1,
        key_prefix=key_prefix,
        state=state,
        labels=wanted_labels,
        newest_first=newest_first,
        is_visible=control.clearance.sees,
        **equal,
    )
    views = [control.view(control.workspaces.registry.peek(one.record), one) for one in found]
    return page_of(views, limit)


def _given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


@router.get("/workspaces/{workspace_id}")
async def get_workspace(workspace_id: str, control: InProject) -> WorkspaceView:
    return control.view(await control.workspace(workspace_id, None))


@router.delete("/workspaces/{workspace_id}", responses=ACCEPTED)
async def delete_workspace(workspace_id: str, control: InProject, submit: Submit) -> LifecycleReply:
    delete = partial(control.workspaces.lifecycle.delete, await control.workspace(workspace_id, None))
    return await submit(delete)


@router.post("/workspaces/{workspace_id}/close", responses=ACCEPTED)
async def close_session(workspace_id: str, control: InProject, submit: Submit) -> LifecycleReply:
    close = partial(control.workspaces.lifecycle.close_session, await control.workspace(workspace_id, None))
    return await submit(close)


@router.post("/workspaces/{workspace_id}/suspend", responses=ACCEPTED)
async def suspend_workspace(
    workspace_id: str, control: InProject, submit: Submit, body: SuspendOptions | None = None
) -> LifecycleReply:
    workspace = await control.workspace(workspace_id)
    refusals.require_suspendable(workspace.record)
    suspend = partial(control.workspaces.lifecycle.suspend, workspace, force=bool(body and body.force))
    return await submit(suspend)


@router.post("/workspaces/{workspace_id}/resume", responses=ACCEPTED)
async def resume_workspace(
    workspace_id: str,
    control: InProject,
    hold: Hold,
    response: Response,
    body: TokenRequest | None = None,
    idempotency_key: IdempotencyKey = None,
) -> LifecycleReply:
    workspace = await control.workspace(workspace_id)
    body = body or TokenRequest()
    granted_tools(control.caller, body)
    outcome = await control.once(idempotency_key, partial(control.workspaces.lifecycle.resume, workspace))
    if not outcome.operation and not hold:
        raise KeyvmError(
            "conflict", "The workspace is running.", reason="already_running", hint="Just use it."
        )
    return await reply_to(control, response, outcome, hold, body)


async def _source_of_fork(control: Control, workspace_id: str) -> WorkspaceController:
    source = await control.workspace(workspace_id)
    if source.record.mounts:
        control.require_operator("fork a workspace that has host folders")
    return source


@router.post("/workspaces/{workspace_id}/fork", responses=ACCEPTED)
async def fork_workspace(
    workspace_id: str, body: ForkRequest, control: InProject, submit: Submit
) -> LifecycleReply:
    """Copy files, memory and processes to a new key. The answer is about the copy."""
    fork = partial(control.workspaces.forks.fork, await _source_of_fork(control, workspace_id), body)
    granted_tools(control.caller, body)
    return await submit(fork, body)


@router.post("/workspaces/{workspace_id}/fork-many", status_code=202)
async def fork_into_many(
    workspace_id: str, body: ForkManyRequest, control: InProject, idempotency_key: IdempotencyKey = None
) -> ForkManyReply:
    """Fork to several keys. All copies are of the same instant, and each has its own operation."""
    service = control.workspaces.forks
    source = await _source_of_fork(control, workspace_id)
    forks = await service.forks_of(
        await control.once(idempotency_key, partial(service.fork_many, source, body))
    )
    return ForkManyReply(forks=[await reply_to(control, Response(), fork, 0) for fork in forks])


@router.patch("/workspaces/{workspace_id}/caps", responses=ACCEPTED)
async def resize_workspace(
    workspace_id: str, body: ResizeRequest, control: InProject, submit: Submit
) -> ResizeReply | LifecycleReply:
    resize = partial(control.workspaces.lifecycle.resize, await control.workspace(workspace_id), body)
    reply = await submit(resize)
    if not reply.operation or not (result := reply.operation.result):
        return reply
    return ResizeReply(
        workspace_id=workspace_id,
        operation_id=reply.operation.id,
        state=reply.workspace.observed_state,
        caps=reply.workspace.caps,
        **result.model_dump(include={"memory", "cpu", "disk"}),
    )


@router.post("/workspaces/{workspace_id}/suspend-when-idle", status_code=202)
async def suspend_when_idle(
    workspace_id: str,
    body: SuspendWhenIdleRequest,
    control: InProject,
    idempotency_key: IdempotencyKey = None,
) -> SuspendWhenIdleReply:
    workspace = await control.workspace(workspace_id)
    suspend = partial(control.workspaces.lifecycle.suspend_when_idle, workspace, body.after_seconds)
    outcome = await control.once(idempotency_key, suspend)
    view = control.view(workspace)
    request = view.idle.suspend_request if view.idle else None
    return SuspendWhenIdleReply(
        workspace=view, suspend_request=request, operation=operation_view(outcome.operation)
    )


@router.delete("/workspaces/{workspace_id}/suspend-when-idle")
async def cancel_suspend_when_idle(workspace_id: str, control: InProject) -> WorkspaceView:
    workspace = await control.workspace(workspace_id)
    await workspace.cancel_suspend_when_idle()
    return control.view(workspace)


@router.post("/workspaces/{workspace_id}/tool-tokens", status_code=201)
async def issue_tool_token(
    workspace_id: str, control: InProject, body: TokenRequest | None = None
) -> ToolToken:
    workspace = await control.workspace(workspace_id, None)
    if workspace.record.desired_state == "deleted":
        raise refusals.deleted()
    return await control.token(workspace, body or TokenRequest())


@router.get("/workspaces/{workspace_id}/agent-sessions", response_model=Page[AgentSession])
async def list_agent_sessions(
    workspace_id: str, control: InProject, limit: Limit = 50, cursor: Cursor = None
) -> object:
    workspace = await control.workspace(workspace_id, None)
    found = await control.services.accounts.tokens.sessions(workspace.id, cursor, limit + 1)
    return page_of(found, limit)
