"""Finding workspaces, so that each has one object in memory."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from keyvm.errors import KeyvmError
from keyvm.runtimes.choice import Runtimes
from keyvm.store.database import Store
from keyvm.store.records import Record, WorkspaceRecord
from keyvm.workspaces.backend import Keeping
from keyvm.workspaces.config import attachments
from keyvm.workspaces.controller import Workspace


def no_workspace() -> KeyvmError:
    hint = "List the project's workspaces."
    return KeyvmError("not_found", "There is no such workspace.", reason="workspace_not_found", hint=hint)


class Loss(NamedTuple):
    """A secret or a volume that is being deleted."""

    secret: str | None = None
    volume_id: str | None = None

    def take_from(self, record: WorkspaceRecord) -> WorkspaceRecord:
        record = replace(record, secrets=[name for name in record.secrets if name != self.secret])
        return attachments.detached(record, [self.volume_id])


class Registry:
    def __init__(self, store: Store, machines: Path, runtimes: Runtimes, keeping: Keeping) -> None:
        self.keeping = keeping
        self._runtimes = runtimes
        self._store = store
        self.machines = machines
        self._loaded: dict[str, Workspace] = {}
        # A deleted workspace is found here for as long as its operation is still storing that.
        self._buried = weakref.WeakValueDictionary[str, Workspace]()

    def loaded(self) -> list[Workspace]:
        return list(self._loaded.values())

    def peek(self, record: WorkspaceRecord) -> Workspace:
        """For looking only: a workspace that is not loaded stays so."""
        return self._loaded.get(record.id) or self._buried.get(record.id) or self._build(record)

    def _build(self, record: WorkspaceRecord) -> Workspace:
        return Workspace(record, self.machines / record.id, self._store, self._runtimes, self.keeping)

    def is_loaded(self, workspace: Workspace) -> bool:
        return self._loaded.get(workspace.id) is workspace

    def add(self, record: WorkspaceRecord) -> Workspace:
        """A new one."""
        return self.load(record)

    async def take(self, record: WorkspaceRecord) -> Workspace:
        """A stored one, to work on. In a cluster it raises MovedError if that is for another node."""
        return self.load(record)

    def load(self, record: WorkspaceRecord) -> Workspace:
        workspace = self.peek(record)
        if workspace.state != "deleted":
            self._loaded[record.id] = workspace
        return workspace

    def unload(self, workspace: Workspace) -> None:
        if self.is_loaded(workspace):
            del self._loaded[workspace.id]

    def discard(self, workspace: Workspace) -> None:
        """Forget a new workspace that could not be stored."""
        self.unload(workspace)

    def bury(self, workspace: Workspace) -> None:
        self.unload(workspace)
        self._buried[workspace.id] = workspace

    async def deprive(self, stored: list[WorkspaceRecord], loss: Loss, deleted: Record) -> None:
        """Store the deleted secret or volume, and take it from these workspaces in the same transaction."""
        await Workspace.update_all(self._store, list(map(self.load, stored)), loss.take_from, deleted)

    async def find(self, workspace_id: str) -> Workspace | None:
        if loaded := self._loaded.get(workspace_id):
            return loaded
        record = await self._store.find_one(WorkspaceRecord, id=workspace_id)
        return await self.take(record) if record else None

    async def get(self, project_id: str, workspace_id: str) -> Workspace:
        workspace = await self.look_at(project_id, workspace_id)
        return workspace if self.is_loaded(workspace) else await self.take(workspace.record)

    async def look_at(self, project_id: str, workspace_id: str) -> Workspace:
        """As `peek` does."""
        workspace = self._loaded.get(workspace_id)
        if not workspace and (record := await self._store.find_one(WorkspaceRecord, id=workspace_id)):
            workspace = self.peek(record)
        if (
            not workspace
            or workspace.record.project_id != project_id
            or workspace.record.purpose == "scratch"
        ):
            raise no_workspace()
        return workspace

    async def look_at_key(self, project_id: str, key: str) -> Workspace | None:
        record = await self._store.find_one(WorkspaceRecord, project_id=project_id, key=key, deleted_at=None)
        return self.peek(record) if record and record.purpose != "scratch" else None

    async def _as_they_are(self, records: list[WorkspaceRecord]) -> list[Workspace]:
        return list(map(self.peek, records))

    async def page(
        self,
        *,
        after: str | None,
        limit: int,
        key_prefix: str,
        state: str | None,
        labels: dict[str, str],
        newest_first: bool,
        is_visible: Callable[[WorkspaceRecord], bool],
        **equal: object,
    ) -> list[Workspace]:
        """State and labels are matched here, since a state in transition exists only in memory."""
        found: list[Workspace] = []
        batch_size = 500 if state or labels else limit
        while len(found) < limit:
            batch = await self._store.page_workspaces(
                after=after, limit=batch_size, key_prefix=key_prefix, newest_first=newest_first, **equal
            )
            for workspace in await self._as_they_are(batch):
                has_just_gone = "deleted_at" in equal and workspace.record.deleted_at
                is_shown = is_visible(workspace.record) and not has_just_gone
                has_labels = labels.items() <= workspace.record.labels.items()
                if state in (None, workspace.state) and has_labels and is_shown:
                    found.append(workspace)
            if len(batch) < batch_size:
                break
            after = batch[-1].id
        return found[:limit]
