"""A node's registry. It works only on the workspaces that it owns, and says whose the others are."""

import asyncio
import contextlib
import random
import time
from functools import partial

from pydantic import TypeAdapter

from keyvm.common.errors import KeyvmError
from keyvm.server.cluster.database.tables import Placement
from keyvm.server.cluster.network.peers import Frame, Line, UnreachableError
from keyvm.server.cluster.ownership import handover, takeover
from keyvm.server.cluster.parts import OwnedWorkspace, Parts
from keyvm.store.records import Record, WorkspaceRecord
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.controller import Snapshot, WorkspaceController
from keyvm.workspaces.machine.host import Host
from keyvm.workspaces.registry import Loss, Registry

_SNAPSHOTS = TypeAdapter(list[Snapshot])
_GLANCE_SECONDS = 1
_DEPRIVE_SECONDS = 10
_TRIES = 3


class NodeRegistry(Registry):
    def __init__(self, parts: Parts, host: Host) -> None:
        super().__init__(host)
        self._parts = parts
        parts.peers.route("glance", self._answer_glance)
        parts.peers.route("deprive", self._answer_deprive)

    def holds(self, workspace_id: str) -> bool:
        return workspace_id in self._parts.owned

    def _choose(self, placement: Placement, is_sent: bool = False) -> str:
        """Choose the workspace's owner.

        Nomad has the last word on where its machine runs. A workspace that is sent here stays, since this
        node may not have heard yet that its last one has closed.
        """
        me = self._parts.me
        members = self._parts.members
        if node_id := placement.node or members.with_newest(placement):
            return node_id
        options = members.open_nodes(placement.hardware) or members.open_nodes(None) or [me]
        return next(
            (one for one in (me if is_sent else placement.last_node, me) if one in options), None
        ) or random.choice(options)

    async def node_for(self, workspace_id: str) -> str:
        placement = (await self._parts.placements.read([workspace_id])).get(workspace_id)
        return self._choose(placement) if placement else self._parts.me

    def load(self, record: WorkspaceRecord) -> WorkspaceController:
        return self.peek(record)

    def add(
        self, record: WorkspaceRecord, works_for: WorkspaceController | None = None
    ) -> WorkspaceController:
        parts = self._parts
        options = self._parts.members.open_nodes(None)
        is_free_to_go = record.observed_state == "creating" and record.purpose != "scratch"
        if is_free_to_go and not record.forked_from and options and parts.me not in options:
            raise MovedError(random.choice(options))
        workspace = super().add(record, works_for)
        parts.placements.add(record.id)
        parts.owned[record.id] = OwnedWorkspace(workspace, parts.placements.held[record.id])
        return workspace

    def discard(self, workspace: WorkspaceController) -> None:
        owned = self._parts.require_owned(workspace)
        handover.forget(self._parts, owned)
        self._parts.placements.drop(owned.placement)

    def _held(self, workspace_id: str) -> WorkspaceController | None:
        if owned := self._parts.owned.get(workspace_id):
            owned.asked_at = time.monotonic()
        return owned.workspace if owned else None

    async def find(self, workspace_id: str) -> WorkspaceController | None:
        return self._held(workspace_id) or await super().find(workspace_id)

    async def get(self, project_id: str, workspace_id: str) -> WorkspaceController:
        return await self.take((await self.look_at(project_id, workspace_id)).record)

    async def take(self, record: WorkspaceRecord) -> WorkspaceController:
        if workspace := self._held(record.id):
            return workspace
        if record.deleted_at:
            return self.peek(record)
        # This has a task of its own, since it must not stop halfway when its caller goes away.
        return await asyncio.shield(self._parts.tasks.spawn(self.acquire(record.id), for_request=True))

    async def acquire(self, workspace_id: str, *, is_sent: bool = False) -> WorkspaceController:
        parts = self._parts
        async with parts.lock(workspace_id):
            if workspace := self._held(workspace_id):
                return workspace
            parts.members.require_lease()
            if not (placement := (await parts.placements.read([workspace_id])).get(workspace_id)):
                raise MovedError
            if (node_id := self._choose(placement, is_sent)) != parts.me or parts.is_stopping:
                raise MovedError(None if node_id == parts.me else node_id)
            (placement,) = await parts.placements.claim([workspace_id])
            record = await self._store.find_one(WorkspaceRecord, id=workspace_id)
            if not record:
                await parts.placements.release(placement)
                raise MovedError
            workspace = self.peek(record)
            parts.placements.held[workspace_id] = placement
            try:
                parts.owned[workspace_id], unfinished = await workspace.run(
                    partial(takeover.prepare, parts, placement)
                )
            except BaseException:
                parts.placements.drop(placement)
                raise
            if workspace.state != "deleted":
                self._loaded[workspace_id] = workspace
            await takeover.continue_work(parts, workspace, unfinished)
            return workspace

    async def _snapshots_of(self, records: list[WorkspaceRecord]) -> list[Snapshot]:
        """Return the workspaces' snapshots, asking their owners for what only their memory has."""
        parts = self._parts
        found = {one.id: self.peek(one).snapshot() for one in records}
        found |= {one: parts.owned[one].workspace.snapshot() for one in found.keys() & parts.owned.keys()}
        placements = await parts.placements.read(found.keys() - parts.owned.keys())

        async def glance(node_id: str) -> None:
            ids = [one.id for one in placements.values() if one.node == node_id]
            answer = await parts.peers.ask(node_id, "glance", _GLANCE_SECONDS, ids=ids) or {}
            found.update(
                {one.record.id: one for one in _SNAPSHOTS.validate_json(answer.get("glimpses", "[]"))}
            )

        await asyncio.gather(*map(glance, {one.node for one in placements.values() if one.node} - {parts.me}))
        return list(found.values())

    async def _answer_glance(self, asked: Frame, line: Line) -> None:
        ours = (self._parts.owned[one].workspace for one in asked["ids"] if one in self._parts.owned)
        await line.send({"glimpses": _SNAPSHOTS.dump_json([one.snapshot() for one in ours])})

    async def _deprive_here(self, workspace_id: str, loss: Loss) -> None:
        if (workspace := await self.find(workspace_id)) and self.is_loaded(workspace):
            await workspace.update(loss.take_from)

    async def _deprive(self, workspace_id: str, loss: Loss) -> None:
        for _ in range(_TRIES):
            try:
                return await self._deprive_here(workspace_id, loss)
            except MovedError as moved:
                fields = {"workspace_id": workspace_id, "loss": loss}
                if moved.node_id and await self._parts.peers.ask(
                    moved.node_id, "deprive", _DEPRIVE_SECONDS, **fields
                ):
                    return None
        raise UnreachableError(was_sent=True)

    async def deprive(self, stored: list[WorkspaceRecord], loss: Loss, deleted: Record) -> None:
        for record in stored:
            await self._deprive(record.id, loss)
        await self._store.save(deleted)

    async def _answer_deprive(self, asked: Frame, line: Line) -> None:
        answer = {}
        with contextlib.suppress(KeyvmError):
            await self._deprive_here(asked["workspace_id"], Loss(*asked["loss"]))
            answer = {"is_done": True}
        await line.send(answer)
