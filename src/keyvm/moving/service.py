"""Exports, imports and backups, one at a time and never beside a prune."""

import asyncio

from keyvm.home import Home
from keyvm.models.storage import Written
from keyvm.moving.backup import Backups
from keyvm.moving.capture import Staging
from keyvm.moving.exporting import export
from keyvm.moving.importing import Importing
from keyvm.store.database import Store
from keyvm.workspaces.assembly import Workspaces
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.requests.open import Opener


class Moving:
    def __init__(self, home: Home, store: Store, workspaces: Workspaces, no_prune: asyncio.Lock) -> None:
        self._store = store
        self._workspaces = workspaces
        self._no_prune = no_prune
        self.staging = Staging(home.staging, workspaces)
        self._importing = Importing(store, workspaces, self.staging)
        self._backups = Backups(home, store, workspaces, self.staging)

    async def export(self, workspace: Workspace, path: str) -> Written:
        async with self._no_prune:
            return await export(self._store, self._workspaces, self.staging, workspace, path)

    async def take_in(self, opener: Opener, path: str, key: str | None) -> tuple[Workspace, list[str]]:
        async with self._no_prune:
            return await self._importing.take_in(opener, path, key)

    async def back_up(self, path: str) -> Written:
        async with self._no_prune:
            return await self._backups.take(path)
