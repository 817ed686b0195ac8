"""Deciding whether a workspace's desktop may be used."""

from keyvm.common.errors import KeyvmError, not_for_mode
from keyvm.models.computer import ComputerUse
from keyvm.resources.templates.builtin import WITHOUT_DESKTOP
from keyvm.resources.templates.catalog import Catalog
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.controller import WorkspaceController


def of(record: WorkspaceRecord, catalog: Catalog) -> ComputerUse:
    """Return the switch's state. Only the guest knows whether a user's template has a desktop."""
    version = catalog.by_id.get(record.template_version.get("version_id", ""))
    inherited = bool(version and version.template and version.template.computer_use)
    available = record.mode == "processful" and (bool(version) or record.template not in WITHOUT_DESKTOP)
    wanted = inherited if record.computer_use is None else record.computer_use
    return ComputerUse(
        enabled=wanted and available, workspace=record.computer_use, template=inherited, available=available
    )


def require_available(record: WorkspaceRecord, catalog: Catalog) -> None:
    if record.mode != "processful":
        raise not_for_mode(record.mode, "computer use")
    if not of(record, catalog).available:
        raise KeyvmError(
            "conflict",
            f"The template {record.template} has no desktop.",
            reason="computer_use_unavailable",
            hint="Open another key with the template python-node-browser.",
        )


def switched_off() -> KeyvmError:
    return KeyvmError(
        "forbidden",
        "Computer use is off for this workspace.",
        reason="computer_use_disabled",
        hint="Switch it on, with workspace_set_computer_use or `keyvm ws set KEY --computer-use on`.",
        details={"tool": "computer"},
    )


def end_views_if_off(workspace: WorkspaceController, catalog: Catalog) -> None:
    if not of(workspace.record, catalog).enabled:
        for stream in list(workspace.activity.views):
            stream.close()
