"""Changing a workspace's labels and what decides when it parks or is deleted."""

from dataclasses import replace
from datetime import datetime, timedelta

from keyvm.common.events import Events
from keyvm.models.workspaces import RetentionPolicy
from keyvm.store.records import WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.config import shapes
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import WorkspaceChanged
from keyvm.workspaces.record import Edit


class Policies:
    def __init__(self, events: Events, access: Access) -> None:
        self._events = events
        self._access = access

    async def _change(self, workspace: WorkspaceController, edit: Edit) -> None:
        def changed(record: WorkspaceRecord) -> WorkspaceRecord:
            workspace.require_living()
            # New labels may bring it under a project's retention policy, which must not take it at once.
            return replace(edit(record), updated_at=now(), last_used_at=now())

        await workspace.update(changed)
        self._events.emit(WorkspaceChanged(workspace))

    async def set_labels(self, workspace: WorkspaceController, labels: dict[str, str]) -> None:
        await self._change(workspace, lambda record: replace(record, labels=labels))

    async def set_idle_policy(self, workspace: WorkspaceController, policy: str | None) -> None:
        if policy and policy.startswith("fixed:"):
            refusals.require_suspendable(workspace.record)
        await self._change(workspace, lambda record: replace(record, idle_policy=policy or "adaptive"))

    async def set_retention(self, workspace: WorkspaceController, policy: RetentionPolicy | None) -> None:
        if policy:
            shapes.require_persistent(workspace.record, "retention")
        days = policy.delete_after_idle_days if policy else None
        await self._change(workspace, lambda record: replace(record, retention_days=days))

    async def keep_alive(self, workspace: WorkspaceController, seconds: int) -> datetime:
        """Keep the workspace awake. A parked one is woken, since its declared work could not go on."""
        self._access.hint(workspace)
        until = now() + timedelta(seconds=seconds)
        await self._change(
            workspace,
            lambda record: replace(record, keepalive_until=max(until, record.keepalive_until or until)),
        )
        return workspace.record.keepalive_until or until
