"""Finding workspaces, so that each has one controller in memory."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from keyvm.common.errors import KeyvmError
from keyvm.store.records import Record, WorkspaceRecord
from keyvm.workspaces.config import attachments
from keyvm.workspaces.controller import Snapshot, WorkspaceController
from keyvm.workspaces.machine.host import Host


def no_workspace() -> KeyvmError:
    hint = "List the project's workspaces."
    return KeyvmError("not_found", "There is no such workspace.", reason="workspace_not_found", hint=hint)


class Loss(NamedTuple):
    """This names a secret or a volume that is being deleted."""

    secret: str | None = None
    volume_id: str | None = None

    def take_from(self, record: WorkspaceRecord) -> WorkspaceRecord:
        record = replace(record, secrets=[name for name in record.secrets if name != self.secret])
        return attachments.detached(record, [self.volume_id])


class Registry:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self.machines = host.machines
        self._loaded: dict[str, WorkspaceController] = {}
        # A deleted workspace is found here for as long as its operation is still storing that.
        self._buried = weakref.WeakValueDictionary[str, WorkspaceController]()

    def loaded(self) -> list[WorkspaceController]:
        return list(self._loaded.values())

    def peek(self, record: WorkspaceRecord) -> WorkspaceController:
        """Return a controller to look at. A workspace that is not loaded stays so."""
        return (
            self._loaded.get(record.id)
            or self._buried.get(record.id)
            or WorkspaceController(record, self._host)
        )

    def is_loaded(self, workspace: WorkspaceController) -> bool:
        return self._loaded.get(workspace.id) is workspace

    def add(
        self, record: WorkspaceRecord, works_for: WorkspaceController | None = None
    ) -> WorkspaceController:
        """Load a new workspace, which the caller is about to store."""
        workspace = self._loaded[record.id] = WorkspaceController(record, self._host, works_for)
        return workspace

    async def take(self, record: WorkspaceRecord) -> WorkspaceController:
        """Load a stored workspace to work on. In a cluster, raise MovedError if that is for another node."""
        return self.load(record)

    def load(self, record: WorkspaceRecord) -> WorkspaceController:
        workspace = self.peek(record)
        if workspace.state != "deleted":
            self._loaded[record.id] = workspace
        return workspace

    def unload(self, workspace: WorkspaceController) -> None:
        if self.is_loaded(workspace):
            del self._loaded[workspace.id]

    def discard(self, workspace: WorkspaceController) -> None:
        """Forget a new workspace that could not be stored."""
        self.unload(workspace)

    def bury(self, workspace: WorkspaceController) -> None:
        self.unload(workspace)
        self._buried[workspace.id] = workspace

    async def deprive(self, stored: list[WorkspaceRecord], loss: Loss, deleted: Record) -> None:
        """Store the deleted secret or volume, and take it from these workspaces in the same transaction."""
        await WorkspaceController.update_all(
            self._host, list(map(self.load, stored)), loss.take_from, deleted
        )

    async def store_facts(self) -> None:
        """Store what has only been noted in memory, such as the time of each workspace's last call."""
        if changed := [one for one in self._loaded.values() if one.has_unstored_facts]:
            await WorkspaceController.update_all(self._host, changed, lambda record: record)

    async def find(self, workspace_id: str) -> WorkspaceController | None:
        if loaded := self._loaded.get(workspace_id):
            return loaded
        record = await self._store.find_one(WorkspaceRecord, id=workspace_id)
        return await self.take(record) if record else None

    async def get(self, project_id: str, workspace_id: str) -> WorkspaceController:
        workspace = await self.look_at(project_id, workspace_id)
        return workspace if self.is_loaded(workspace) else await self.take(workspace.record)

    async def look_at(self, project_id: str, workspace_id: str) -> WorkspaceController:
        """Find a workspace to look at, without loading it."""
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

    async def has_any(self, **equal: object) -> bool:
        return bool(
            await self._store.page_workspaces(
                after=None, limit=1, key_prefix="", newest_first=False, deleted_at=None, **equal
            )
        )

    async def record_of(self, workspace_id: str) -> WorkspaceRecord | None:
        loaded = self._loaded.get(workspace_id)
        return loaded.record if loaded else await self._store.find_one(WorkspaceRecord, id=workspace_id)

    async def look_at_key(self, project_id: str, key: str) -> WorkspaceController | None:
        record = await self._store.find_one(WorkspaceRecord, project_id=project_id, key=key, deleted_at=None)
        return self.peek(record) if record and record.purpose != "scratch" else None

    async def _snapshots_of(self, records: list[WorkspaceRecord]) -> list[Snapshot]:
        return [self.peek(record).snapshot() for record in records]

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
    ) -> list[Snapshot]:
        """List workspaces. State and labels are matched here, since a transition exists only in memory."""
        found: list[Snapshot] = []
        batch_size = 500 if state or labels else limit
        while len(found) < limit:
            batch = await self._store.page_workspaces(
                after=after, limit=batch_size, key_prefix=key_prefix, newest_first=newest_first, **equal
            )
            for workspace in await self._snapshots_of(batch):
                has_just_gone = "deleted_at" in equal and workspace.record.deleted_at
                is_shown = is_visible(workspace.record) and not has_just_gone
                has_labels = labels.items() <= workspace.record.labels.items()
                if state in (None, workspace.state) and has_labels and is_shown:
                    found.append(workspace)
            if len(batch) < batch_size:
                break
            after = batch[-1].id
        return found[:limit]
