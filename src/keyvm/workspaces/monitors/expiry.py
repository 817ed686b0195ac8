"""Deleting what has gone unused for too long: sessions, workspaces with a retention policy, checkpoints."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from keyvm.models.policies import ProjectRetention
from keyvm.models.workspaces import Retention
from keyvm.store.database import Store
from keyvm.store.records import CheckpointRecord, ProjectRecord, ReceiptRecord, WorkspaceRecord, now
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.monitors.idle import IdleMonitor
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests import receipts
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.tasks import Tasks

_SWEEP_SECONDS = 60
_PATIENCE_SECONDS = 2
_RUN_RETENTION = timedelta(days=7)


def stored_policy(policy: ProjectRetention | None) -> dict[str, Any] | None:
    """Return a project's retention policy as it is stored, counting from now."""
    return {"policy": policy.model_dump(), "since": now().isoformat()} if policy else None


@dataclass
class Expiry:
    session_idle_seconds: int
    store: Store
    registry: Registry
    dispatcher: Dispatcher
    lifecycle: Lifecycle
    idle: IdleMonitor
    checkpoints: Checkpoints
    projects: Mapping[str, ProjectRecord]
    tasks: Tasks
    # These are the ids of the workspaces and checkpoints that are being looked at.
    _expiring: set[str] = field(default_factory=set)

    def session_seconds(self, record: WorkspaceRecord) -> int:
        return record.template_version.get("idle_timeout_seconds") or self.session_idle_seconds

    def project_policy(self, project_id: str) -> ProjectRetention | None:
        stored = self.projects[project_id].retention
        return ProjectRetention(**stored["policy"]) if stored else None

    def retention_of(self, record: WorkspaceRecord) -> Retention | None:
        """Return when the workspace is due for deletion. Days before a policy was set do not count."""
        if record.lifetime == "session" or record.deleted_at:
            return None
        used = max(record.last_used_at, record.keepalive_until or record.last_used_at)
        if days := record.retention_days:
            return Retention(
                delete_after_idle_days=days, delete_at=used + timedelta(days), source="workspace"
            )
        stored = self.projects[record.project_id].retention
        policy = self.project_policy(record.project_id)
        if not stored or not policy or not (policy.labels or {}).items() <= record.labels.items():
            return None
        days = policy.delete_after_idle_days
        used = max(used, datetime.fromisoformat(stored["since"]))
        return Retention(delete_after_idle_days=days, delete_at=used + timedelta(days), source="project")

    def _is_due(self, workspace: WorkspaceController) -> bool:
        record = workspace.record
        if workspace.activity.calls or workspace.operations or record.desired_state == "deleted":
            return False
        if record.lifetime == "session":
            return workspace.idle_seconds(
                (now() - record.last_used_at).total_seconds()
            ) >= self.session_seconds(record)
        return bool((retention := self.retention_of(record)) and retention.delete_at <= now())

    async def _expire(self, record: WorkspaceRecord) -> None:
        workspace = await self.registry.find(record.id)
        if not workspace or not self._is_due(workspace):
            return
        # An agent that gives no answer has shown no work, and must not keep its workspace for ever.
        with contextlib.suppress(*GUEST_FAULTS):
            if not await self.idle.is_quiet(workspace):
                return
        if self._is_due(workspace):
            why = "idle_timeout" if workspace.record.lifetime == "session" else "retention"
            await self.lifecycle.delete(workspace, None, why)

    async def _drop(self, checkpoint: CheckpointRecord) -> None:
        owner = await self.registry.find(checkpoint.workspace_id)
        if owner and not owner.operations:
            await self.checkpoints.delete(owner, checkpoint.id)

    async def _apart(self, subject_id: str, work: Callable[[], Awaitable[None]]) -> None:
        """Do the work in a task of its own, so that one that fails or hangs does not hold up the rest."""

        async def run() -> None:
            try:
                await work()
            finally:
                self._expiring.remove(subject_id)

        if subject_id not in self._expiring:
            self._expiring.add(subject_id)
            await asyncio.wait([self.tasks.spawn(run())], timeout=_PATIENCE_SECONDS)

    async def _sweep(self) -> None:
        await self.registry.store_facts()
        await self.store.forget(ReceiptRecord, before=now() - receipts.RETENTION)
        await self.store.forget_runs(before=now() - _RUN_RETENTION)
        with_policy = [project.id for project in self.projects.values() if project.retention]
        for record in await self.store.workspaces_that_may_expire(now() - timedelta(days=1), with_policy):
            if self._is_due(self.registry.peek(record)):
                await self._apart(record.id, partial(self._expire, record))
        for checkpoint in await self.store.expired_checkpoints(now()):
            await self._apart(checkpoint.id, partial(self._drop, checkpoint))

    async def keep_sweeping(self) -> None:
        while not self.dispatcher.is_stopping:
            await self._sweep()
            await asyncio.sleep(min(_SWEEP_SECONDS, self.session_idle_seconds / 4))
