"""Finding workspaces, so that each has one object in memory."""

from pathlib import Path

from keyvm.errors import KeyvmError
from keyvm.runtimes.choice import Runtimes
from keyvm.store.database import Store
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.workspace import Workspace


class Registry:
    def __init__(self, store: Store, machines: Path, runtimes: Runtimes) -> None:
        self._runtimes = runtimes
        self._store = store
        self.machines = machines
        self._loaded: dict[str, Workspace] = {}

    def loaded(self) -> list[Workspace]:
        return list(self._loaded.values())

    def peek(self, record: WorkspaceRecord) -> Workspace:
        """For looking only: a workspace that is not loaded stays so."""
        return self._loaded.get(record.id) or Workspace(record, self.machines / record.id, self._runtimes)

    def load(self, record: WorkspaceRecord) -> Workspace:
        workspace = self.peek(record)
        if workspace.state != "deleted":
            self._loaded[record.id] = workspace
        return workspace

    def unload(self, workspace: Workspace) -> None:
        self._loaded.pop(workspace.id, None)

    async def find(self, workspace_id: str) -> Workspace | None:
        if loaded := self._loaded.get(workspace_id):
            return loaded
        record = await self._store.find_one(WorkspaceRecord, id=workspace_id)
        return self.load(record) if record else None

    async def get(self, project_id: str, workspace_id: str) -> Workspace:
        workspace = await self.find(workspace_id)
        if (
            not workspace
            or workspace.record.project_id != project_id
            or workspace.record.purpose == "scratch"
        ):
            raise KeyvmError(
                "not_found",
                "There is no such workspace.",
                reason="workspace_not_found",
                hint="List the project's workspaces.",
            )
        return workspace

    async def find_by_key(self, project_id: str, key: str) -> Workspace | None:
        record = await self._store.find_one(WorkspaceRecord, project_id=project_id, key=key, deleted_at=None)
        return self.load(record) if record and record.purpose != "scratch" else None

    async def page(
        self,
        *,
        after: str | None,
        limit: int,
        key_prefix: str,
        state: str | None,
        labels: dict[str, str],
        newest_first: bool,
        **equal: object,
    ) -> list[Workspace]:
        """State and labels are matched here, since a state in transition exists only in memory."""
        found: list[Workspace] = []
        batch_size = 500 if state or labels else limit
        while len(found) < limit:
            batch = await self._store.page_workspaces(
                after=after, limit=batch_size, key_prefix=key_prefix, newest_first=newest_first, **equal
            )
            for workspace in map(self.peek, batch):
                if state in (None, workspace.state) and labels.items() <= workspace.record.labels.items():
                    found.append(workspace)
            if len(batch) < batch_size:
                break
            after = batch[-1].id
        return found[:limit]
