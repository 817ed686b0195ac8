"""Exports, imports and backups, one at a time and never beside a prune."""

import asyncio
from functools import partial

from keyvm.common.home import Home
from keyvm.features.backup.backup import HomeBackup
from keyvm.features.backup.capture import Staging
from keyvm.features.backup.exporter import export
from keyvm.features.backup.importer import Importer
from keyvm.models.storage import Written
from keyvm.store.database import Store
from keyvm.workspaces.assembly import Workspaces
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.requests.open import Opener


class BackupService:
    def __init__(self, home: Home, store: Store, core: Workspaces, no_prune: asyncio.Lock) -> None:
        self._no_prune = no_prune
        self.staging = staging = Staging(home.staging, core.runtimes, core.checkpoints)
        self._export = partial(export, store, core.catalog, core.blobs, core.runtimes.images_folder, staging)
        self._home_backup = HomeBackup(home, store, staging, core.registry, core.runtimes, core.blobs)
        self._importer = Importer(
            store,
            staging,
            core.registry,
            core.runtimes,
            core.blobs,
            core.backend,
            core.secrets,
            core.catalog,
            core.checkpoints,
            core.dispatcher,
            core.lifecycle,
        )

    async def export(self, workspace: WorkspaceController, path: str) -> Written:
        async with self._no_prune:
            return await self._export(workspace, path)

    async def import_workspace(
        self, opener: Opener, path: str, key: str | None
    ) -> tuple[WorkspaceController, list[str]]:
        async with self._no_prune:
            return await self._importer.import_workspace(opener, path, key)

    async def back_up(self, path: str) -> Written:
        async with self._no_prune:
            return await self._home_backup.take(path)
