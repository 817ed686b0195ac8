"""A tree's numbered states. Each is published whole, in one transaction, after its blobs are on the disk."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.features.file_first.nodes import EMPTY, Trees
from keyvm.models.trees import Revision, TreeChange
from keyvm.protocol.paths import as_text
from keyvm.store import marks
from keyvm.store.database import Store
from keyvm.store.marks import Mark
from keyvm.store.records import Record, RevisionRecord, WorkspaceRecord, now
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.record import Change


class Revisions:
    def __init__(self, store: Store, trees: Trees) -> None:
        self._store = store
        self.trees = trees
        # This has the id of the running execution for each workspace that has one.
        self.holders: dict[str, str] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def lock(self, workspace: WorkspaceController) -> asyncio.Lock:
        return self._locks.setdefault(workspace.id, asyncio.Lock())

    @contextlib.asynccontextmanager
    async def changing(self, workspace: WorkspaceController) -> AsyncIterator[None]:
        async with self.lock(workspace):
            workspace.require_living()
            workspace.note_use()
            with self.trees.blobs.lease():
                yield

    def require_free(self, workspace: WorkspaceController, expected: int | None = None) -> None:
        if holder := self.holders.get(workspace.id):
            raise KeyvmError(
                "workspace_busy",
                f"The execution {holder} holds the workspace.",
                reason="execution_in_progress",
                hint="Send the request again when it has ended.",
                retryable=True,
                details={"execution_id": holder, "retry_after_seconds": 1},
            )
        if expected not in (None, current := workspace.record.tree_revision):
            raise KeyvmError(
                "conflict",
                f"The tree is at revision {current}, not {expected}. Nothing was changed.",
                reason="tree_revision_mismatch",
                hint="Look at what has changed, then repeat it.",
                details={"current_tree_revision": current},
            )

    async def root(self, workspace: WorkspaceController, number: int | None = None) -> str:
        if not (number := workspace.record.tree_revision if number is None else number):
            return EMPTY
        if found := await self._store.find_one(RevisionRecord, workspace_id=workspace.id, number=number):
            return found.root
        message = f"The tree has the revisions 0 to {workspace.record.tree_revision}."
        raise KeyvmError("not_found", message, reason="revision_not_found", hint="Give one of those.")

    async def size(self, workspace: WorkspaceController) -> int:
        """Return the total size of the files in the current revision."""
        return sum(
            one.size
            for one in (await asyncio.to_thread(self.trees.node, await self.root(workspace))).values()
        )

    async def repeat_of(self, mark: Mark | None) -> dict[str, Any] | None:
        earlier = await self._store.find_repeat(RevisionRecord, mark)
        return earlier.reply if earlier else None

    async def publish(
        self,
        workspace: WorkspaceController,
        root: str,
        cause: str,
        *along: Record,
        mark: Mark | None = None,
        reply: dict[str, Any] | None = None,
    ) -> None:
        def decide(record: WorkspaceRecord) -> Change:
            revision = RevisionRecord(
                workspace_id=workspace.id,
                number=record.tree_revision + 1,
                root=root,
                cause=cause,
                mark=marks.stored(mark),
                reply=reply,
            )
            return Change(
                replace(record, tree_revision=revision.number, updated_at=now()), [revision, *along]
            )

        await workspace.commit(decide)

    async def page(
        self, workspace: WorkspaceController, before: str | None, limit: int
    ) -> list[RevisionRecord]:
        return await self._store.page(RevisionRecord, before=before, limit=limit, workspace_id=workspace.id)

    async def changes(self, old: str, new: str, skip: int, limit: int) -> list[TreeChange]:
        """Return a page of the differences between two trees, in the order of their paths."""
        found = await asyncio.to_thread(lambda: sorted(self.trees.changes(old, new)))
        return [
            TreeChange(path=as_text(path), change=change, type=kind)
            for path, change, kind in itertools.islice(found, skip, skip + limit)
        ]

    async def restore(
        self, workspace: WorkspaceController, number: int, expected: int | None, mark: Mark | None
    ) -> Revision:
        """Publish an earlier tree as a new revision, so that the restore can be undone too."""
        async with self.changing(workspace):
            if earlier := await self.repeat_of(mark):
                return Revision.model_validate(earlier)
            self.require_free(workspace, expected)
            root = await self.root(workspace, number)
            made = Revision(
                number=workspace.record.tree_revision + 1, cause=f"restore {number}", created_at=now()
            )
            await self.publish(workspace, root, made.cause, mark=mark, reply=made.model_dump(mode="json"))
            return made

    async def forget(self, workspace: WorkspaceController) -> None:
        async with self.lock(workspace):
            await self._store.delete_all(RevisionRecord, workspace_id=workspace.id)
