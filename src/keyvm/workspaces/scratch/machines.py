"""Short-lived machines for builds, bursts and executions. They are workspaces that /v1 never shows."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from keyvm.images.shelf import Report
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, WorkspaceRecord
from keyvm.workspaces import refusals
from keyvm.workspaces.calls.access import ANSWER_SECONDS
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.records import configured_like
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.drafts import DRAFT_SUFFIX, Fill, fill_folder
from keyvm.workspaces.machine.driver import Power
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.tasks import Tasks

T = TypeVar("T")
_PATIENCE_SECONDS = 3


class NoRoomError(Exception):
    """The host has no memory for it just now. Nothing ran."""


def record_like(source: WorkspaceRecord) -> WorkspaceRecord:
    """Of its folders it has the immutable ones alone."""
    record = configured_like(source, "")
    return replace(
        record,
        mode="processful",
        memory_mib_held=None,
        base=source.base,
        mounts=[],
        attachments=attachments.attached(record, "immutable"),
        applied=source.applied,
        secrets=[],
        inputs={},
    )


class Scratch:
    def __init__(
        self,
        store: Store,
        registry: Registry,
        power: Power,
        lifecycle: Lifecycle,
        tasks: Tasks,
    ) -> None:
        self._store = store
        self._registry = registry
        self._power = power
        self._lifecycle = lifecycle
        self._tasks = tasks
        self._work = Tasks()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Work that needs such a machine. It is cancelled when the daemon stops."""
        return self._work.spawn(work)

    async def stop(self) -> None:
        await self._work.cancel()

    async def remove_leftovers(self) -> None:
        for record in await self._store.find(WorkspaceRecord, purpose="scratch"):
            self._tasks.spawn(self.discard(self._registry.load(record)))

    def load(self, record: WorkspaceRecord) -> Workspace:
        record = replace(
            record,
            key=f"sf:scratch:{record.id}",
            purpose="scratch",
            idle_policy="never",
            lifetime="persistent",
            retention_days=None,
            labels={},
        )
        return self._registry.add(record)

    @contextlib.asynccontextmanager
    async def machine(
        self,
        record: WorkspaceRecord,
        *,
        works_for: Workspace | None = None,
        copy: Fill | None = None,
        report: Report | None = None,
    ) -> AsyncIterator[Workspace]:
        """From its template, or booted from the disk that `copy` gives.

        One that works for a workspace has a caller waiting, and raises NoRoomError in place of queueing.
        """
        workspace = self.load(record)
        workspace.works_for = works_for

        async def copy_disk(draft: Path) -> None:
            assert copy
            await copy(draft)
            workspace.runtime.drop_memory(draft, "copied")

        try:
            if works_for:
                works_for.stand_in = workspace
            if copy:
                await workspace.store_facts()
                await fill_folder(workspace.runtime, workspace.folder, copy_disk)
            await self.open(workspace, report)
            yield workspace
        finally:
            if works_for:
                works_for.stand_in = None
            discarding = self._tasks.spawn(self.discard(workspace))
            await asyncio.wait([discarding])

    async def open(self, workspace: Workspace, report: Report | None) -> None:
        opening = (await self._lifecycle.aim(workspace, "open", None, created=True)).operation
        assert opening
        said, queued_at = None, 0.0
        while not opening.record.completed_at:
            if report and opening.record.state_reason not in (None, said):
                said = opening.record.state_reason
                report("Waiting for the host's memory" if said == "host_capacity" else str(said))
            if workspace.works_for and opening.record.state == "capacity_pending":
                queued_at = queued_at or time.monotonic()
                if time.monotonic() > queued_at + _PATIENCE_SECONDS:
                    raise NoRoomError
            await opening.wait_for_change(1)
        await opening.require_success()

    async def halt(self, workspace: Workspace) -> None:
        """Afterwards all that it wrote is on the host, and nothing of it runs."""
        async with workspace.lock:
            if not workspace.machine:
                raise refusals.not_running()
            async with asyncio.timeout(ANSWER_SECONDS):
                await (await self._power.wake(workspace)).call("pause", {})
            await self._power.switch_off(workspace)

    async def discard(self, workspace: Workspace) -> None:
        if workspace.state != "deleted":
            deletion = (await self._lifecycle.aim(workspace, "delete", None)).operation
            assert deletion
            await deletion.wait_for_end()
        if workspace.state == "deleted":
            draft = workspace.folder.with_suffix(DRAFT_SUFFIX)
            if draft.exists():
                await workspace.runtime.remove(draft)
            await self._store.delete(
                *await self._store.find(OperationRecord, workspace_id=workspace.id), workspace.record
            )
