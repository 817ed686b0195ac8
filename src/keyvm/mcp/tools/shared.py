"""Arguments and results that several tools about workspaces have."""

from keyvm.client import AsyncWorkspace, KeyvmError
from keyvm.mcp.call import Call
from keyvm.mcp.results import present
from keyvm.mcp.schema import boolean, choice, integer, record, string, text_map
from keyvm.mcp.tool import Fields
from keyvm.models.workspaces import Operation, WorkspaceView

LABELS = text_map("Names and values to find the workspace by. They replace any that it has.")
SIZE = {
    "cpu_millis": integer("Processor share: 1000 is one CPU.", 1, 64_000),
    "memory_mib": integer("Memory in MiB.", 256, 1 << 20),
    "disk_gib": integer("Disk size in GiB.", 1, 4096),
    "allocation_mode": choice("elastic holds only what commands use, up to memory_mib.", "fixed", "elastic"),
    "memory_mib_held": integer(
        "The memory that an elastic workspace keeps when idle. Default: 1024.", 512, 1 << 20
    ),
}
WAIT = boolean("Return when it is done, rather than at once with an operation for operation_wait.")
OPERATION_ID = string("From a result or a timeout error.", longest=64, pattern="^[A-Za-z0-9-]+$")
RETENTION = record({"delete_after_idle_days": integer("Days without use.", 1, 3650)}, {}) | {
    "description": "Delete the workspace for good once it has been idle this long."
}


_SUMMARY_FIELDS = (
    "id", "workspace_key", "observed_state", "runtime", "isolation", "desired_state", "residency", "mode",
    "lifetime", "caps", "memory", "purpose", "disk_layout",
)  # fmt: skip
_DETAIL_FIELDS = (
    "forked_from_workspace_id", "failure", "created_at", "deleted_at", "ended_reason", "pending_reason",
    "idle_timeout_seconds", "retention", "upgrade_available", "upgrade_pending", "tree_revision", "startup",
)  # fmt: skip
_ONLY_IN_STATUS = (
    "memory",
    "disk_layout",
    "created_at",
    "active_operation",
    "runtime",
)
_USUAL = {
    "residency": "resident",
    "mode": "processful",
    "lifetime": "persistent",
    "purpose": "standard",
    "idle_policy": "adaptive",
    "upgrade_available": False,
    "upgrade_pending": False,
}


def describe(view: WorkspaceView) -> Fields:
    fields = view.model_dump(mode="json", exclude_none=True)
    idle = fields.get("idle", {})
    return present(
        **{name: fields.get(name) for name in _SUMMARY_FIELDS},
        template=view.template.model_dump(
            include={"slug", "version", "immutable_version"}, exclude_none=True
        ),
        volumes=[one.model_dump(include={"volume_name", "mount_path", "mode"}) for one in view.volumes]
        or None,
        image=view.image,
        egress=fields.get("egress"),
        labels=view.labels or None,
        computer_use=view.computer_use.enabled or None,
        idle_policy=idle.get("policy"),
        suspend_request=idle.get("suspend_request"),
        active_operation=describe_operation(view.active_operation),
        **{name: fields.get(name) for name in _DETAIL_FIELDS},
    )


def describe_briefly(view: WorkspaceView) -> Fields:
    """Describe a workspace without what is usual. workspace_status has it all."""
    usual = _USUAL | {"desired_state": view.observed_state}
    fields = describe(view)
    return {
        name: value
        for name, value in fields.items()
        if name not in _ONLY_IN_STATUS and usual.get(name) != value
    }


def describe_operation(operation: Operation | None, *, with_times: bool = False) -> Fields | None:
    if operation is None:
        return None
    shown = {"id", "kind", "state", "state_reason", "error", *(("created_at", "completed_at") * with_times)}
    fields = operation.model_dump(mode="json", exclude_none=True, include=shown)
    return fields | (operation.result.model_dump(mode="json", exclude_none=True) if operation.result else {})


def outcome(call: Call, workspace: AsyncWorkspace, operation: Operation | None, *, timed: bool) -> Fields:
    if not timed and not call.waited.loss:
        call.waited.waits.clear()
    return {"workspace": describe_briefly(workspace.view), "operation": describe_operation(operation)}


async def require_own_operation(call: Call, operation_id: str) -> None:
    operation = await call.client.get_operation(operation_id)
    view = call.require_mode(await call.client.get_by_id(operation.workspace_id)).view
    if view.workspace_key == call.key:
        return
    # A fork's operation belongs to the copy, but it is the source that asked for it.
    if operation.kind == "fork" and view.forked_from_workspace_id == (await call.look_up()).id:
        return
    raise KeyvmError(
        "workspace_pinned" if call.config.pinned_key else "not_found",
        f"The operation {operation_id} is not one of the workspace {call.key!r}.",
        hint="workspace_status lists its latest operations.",
    )
