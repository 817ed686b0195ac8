"""Tools that resize a workspace, save its state or replace it."""

from typing import Any

from keyvm.mcp.call import Call
from keyvm.mcp.schema import boolean, choice, string
from keyvm.mcp.tool import Fields, tool
from keyvm.mcp.tools.shared import SIZE, WAIT, describe_operation, outcome
from keyvm.models.workspaces import MAX_KEY_LENGTH


@tool(
    "workspace_resize",
    "changes",
    idempotent=True,
    optional={
        **SIZE,
        "at_least": boolean("Leave alone what is large enough already."),
        "wait": WAIT | {"default": True},
    },
)
async def workspace_resize(call: Call, *, wait: bool, **options: Any) -> Fields:
    """Change a workspace's memory, processors or disk without a restart, running or suspended. Name at least
    one. A disk only grows. The result says of each when it applies.
    """
    workspace = await call.look_up()
    operation = await workspace.resize(wait=wait, **options)
    call.waited.waits.clear()
    fields = {"state": workspace.view.observed_state, "caps": workspace.view.caps.model_dump()}
    if not operation.result:
        return fields | {"operation": describe_operation(operation)}
    resized = operation.result.model_dump(include={"memory", "cpu", "disk"}, exclude_none=True)
    return (
        fields
        | resized
        | {"operation_id": operation.id, "message": operation.result.in_words("workspace_upgrade")}
    )


@tool("workspace_upgrade", "destroys", optional={"at": choice("When. Default: now.", "now", "next_resume")})
async def workspace_upgrade(call: Call, *, at: str = "now") -> Fields:
    """Boot a workspace with the newest agent, and with any size that waits for a boot. Its files are kept,
    but every process ends.
    """
    workspace = await call.look_up()
    return outcome(call, workspace, await workspace.upgrade(at=at), timed=at == "now")


@tool(
    "workspace_checkpoint",
    "changes",
    required={
        "name": string(
            "An earlier checkpoint of this name is renamed and kept for 7 days.", longest=MAX_KEY_LENGTH
        )
    },
)
async def workspace_checkpoint(call: Call, *, name: str) -> Fields:
    """Save a workspace's files, memory and running processes under a name, before a step that may go wrong.
    workspace_rollback returns to it. Folders mounted from the host are not saved.
    """
    return {"name": name, "checkpoint_id": (await (await call.look_up()).checkpoint(name)).id}


@tool("workspace_list_checkpoints", "reads")
async def workspace_list_checkpoints(call: Call) -> Fields:
    """List a workspace's checkpoints, oldest first."""
    checkpoints = await (await call.look_up()).checkpoints()
    return {"checkpoints": [one.model_dump(mode="json", exclude_none=True) for one in checkpoints]}


@tool(
    "workspace_rollback",
    "destroys",
    required={"name": string("A checkpoint's name or id.", longest=MAX_KEY_LENGTH)},
)
async def workspace_rollback(call: Call, *, name: str) -> Fields:
    """Return a workspace to a checkpoint, with the files, memory and processes that it had then. The state
    that this replaces becomes the checkpoint before-rollback.
    """
    workspace = await call.look_up()
    return outcome(call, workspace, await workspace.rollback(name), timed=True)
