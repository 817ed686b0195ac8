"""Short-lived machines for builds, bursts and executions. They are workspaces that /v1 never shows."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from keyvm.protocol import methods
from keyvm.runtimes.images.store import Report
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, WorkspaceRecord
from keyvm.workspaces import refusals
from keyvm.workspaces.calls.access import ANSWER_SECONDS
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.records import configured_like
from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine.drafts import DRAFT_SUFFIX, Fill, fill_folder
from keyvm.workspaces.operations.delete import Delete
from keyvm.workspaces.operations.resume import Open
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.tasks import Tasks

T = TypeVar("T")
_PATIENCE_SECONDS = 3


class NoRoomError(Exception):
    """The host has no memory for a scratch machine just now, so nothing ran."""


def record_like(source: WorkspaceRecord) -> WorkspaceRecord:
    """Return the record of a scratch machine like this workspace. It has only the immutable folders."""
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


@dataclass
class Scratch:
    store: Store
    registry: Registry
    dispatcher: Dispatcher
    tasks: Tasks
    _work: Tasks = field(default_factory=Tasks)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that needs a scratch machine. It is cancelled when the daemon stops."""
        return self._work.spawn(work)

    async def stop(self) -> None:
        await self._work.cancel()

    async def remove_leftovers(self) -> None:
        for record in await self.store.find(WorkspaceRecord, purpose="scratch"):
            self.tasks.spawn(self.discard(self.registry.load(record)))

    def load(
        self,
        record: WorkspaceRecord,
        works_for: WorkspaceController | None = None,
        prefix: str = "sf:scratch:",
    ) -> WorkspaceController:
        record = replace(
            record,
            key=prefix + record.id,
            purpose="scratch",
            idle_policy="never",
            lifetime="persistent",
            retention_days=None,
            labels={},
        )
        return self.registry.add(record, works_for)

    @contextlib.asynccontextmanager
    async def machine(
        self,
        record: WorkspaceRecord,
        *,
        works_for: WorkspaceController | None = None,
        copy: Fill | None = None,
        report: Report | None = None,
    ) -> AsyncIterator[WorkspaceController]:
        """Yield a machine that is made from its template, or booted from the disk that `copy` gives.

        One that works for a workspace has a caller waiting, and raises NoRoomError in place of queueing.
        """
        workspace = self.load(record, works_for)

        async def copy_disk(draft: Path) -> None:
            assert copy
            await copy(draft)
            workspace.runtime.drop_memory(draft, "copied")

        try:
            with works_for.activity.stand_ins.add(workspace) if works_for else contextlib.nullcontext():
                if copy:
                    await workspace.store_facts()
                    await fill_folder(workspace.runtime, workspace.folder, copy_disk)
                await self.open(workspace, report)
                yield workspace
        finally:
            discarding = self.tasks.spawn(self.discard(workspace))
            await asyncio.wait([discarding])

    async def open(self, workspace: WorkspaceController, report: Report | None) -> None:
        opening = await self.dispatcher.submit(workspace, Open())
        said = None
        queued_at = 0.0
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

    async def halt(self, workspace: WorkspaceController) -> None:
        """Sync and end the machine, so that all that it wrote is on the host and nothing of it runs."""

        async def halt(turn: Turn) -> None:
            if not workspace.machine:
                raise refusals.not_running()
            async with asyncio.timeout(ANSWER_SECONDS):
                await (await turn.machine.wake()).call(methods.PAUSE({}))
            await turn.machine.switch_off()

        await workspace.run(halt)

    async def discard(self, workspace: WorkspaceController) -> None:
        if workspace.state != "deleted":
            await (await self.dispatcher.submit(workspace, Delete())).wait_for_end()
        if workspace.state == "deleted":
            draft = workspace.folder.with_suffix(DRAFT_SUFFIX)
            if draft.exists():
                await workspace.runtime.remove(draft)
            await self.store.delete(
                *await self.store.find(OperationRecord, workspace_id=workspace.id), workspace.record
            )
