"""A node's registry. It works only on the workspaces that it owns, and says whose the others are."""

import asyncio
import contextlib
import random
import time
from typing import NamedTuple

from pydantic import TypeAdapter

from keyvm.cluster import arriving, leaving
from keyvm.cluster.parts import Parts, Stay
from keyvm.cluster.peers import Frame, Line, UnreachableError
from keyvm.cluster.tables import Placement
from keyvm.errors import KeyvmError
from keyvm.models.workspaces import Residency, State
from keyvm.runtimes.choice import Runtimes
from keyvm.store.records import OperationRecord, Record, WorkspaceRecord
from keyvm.workspaces.backend import Keeping, MovedError
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.operations.runner import OperationHandle
from keyvm.workspaces.registry import Loss, Registry


class _Glimpse(NamedTuple):
    record: WorkspaceRecord
    transition: State | None
    residency: Residency
    operations: list[OperationRecord]


_GLIMPSES = TypeAdapter(list[_Glimpse])
_GLANCE_SECONDS = 1
_DEPRIVE_SECONDS = 10
_TRIES = 3


class Owning(Registry):
    def __init__(self, parts: Parts, runtimes: Runtimes, keeping: Keeping) -> None:
        super().__init__(parts.store, parts.home.machines, runtimes, keeping)
        self._parts = parts
        parts.peers.handlers |= {"glance": self._answer_glance, "deprive": self._answer_deprive}

    def holds(self, workspace_id: str) -> bool:
        return workspace_id in self._parts.stays

    def _choose(self, placement: Placement, is_sent: bool = False) -> str:
        """Which node should own it. Nomad has the last word on where its machine runs.

        One that is sent here stays, since this node may not have heard yet that its last one has closed.
        """
        me, members = self._parts.me, self._parts.members
        if node_id := placement.node or members.with_newest(placement):
            return node_id
        options = members.open_nodes(placement.hardware) or members.open_nodes(None) or [me]
        return next(
            (one for one in (me if is_sent else placement.last_node, me) if one in options), None
        ) or random.choice(options)

    async def node_for(self, workspace_id: str) -> str:
        placement = (await self._parts.placements.read([workspace_id])).get(workspace_id)
        return self._choose(placement) if placement else self._parts.me

    def load(self, record: WorkspaceRecord) -> Workspace:
        return self.peek(record)

    def add(self, record: WorkspaceRecord) -> Workspace:
        parts, options = self._parts, self._parts.members.open_nodes(None)
        is_free_to_go = record.observed_state == "creating" and record.purpose != "scratch"
        if is_free_to_go and not record.forked_from and options and parts.me not in options:
            raise MovedError(random.choice(options))
        workspace = super().load(record)
        parts.placements.add(record.id)
        parts.stays[record.id] = Stay(workspace, parts.placements.held[record.id])
        return workspace

    def discard(self, workspace: Workspace) -> None:
        stay = self._parts.stay_of(workspace)
        leaving.forget(self._parts, stay)
        self._parts.placements.drop(stay.placement)

    def _held(self, workspace_id: str) -> Workspace | None:
        if stay := self._parts.stays.get(workspace_id):
            stay.asked_at = time.monotonic()
        return stay.workspace if stay else None

    async def find(self, workspace_id: str) -> Workspace | None:
        return self._held(workspace_id) or await super().find(workspace_id)

    async def get(self, project_id: str, workspace_id: str) -> Workspace:
        return await self.take((await self.look_at(project_id, workspace_id)).record)

    async def take(self, record: WorkspaceRecord) -> Workspace:
        if workspace := self._held(record.id):
            return workspace
        if record.deleted_at:
            return self.peek(record)
        # A task of its own, since it must not stop halfway when its caller goes away.
        return await asyncio.shield(self._parts.tasks.spawn(self.take_on(record.id), for_request=True))

    async def take_on(self, workspace_id: str, *, is_sent: bool = False) -> Workspace:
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
                await parts.placements.let_go(placement)
                raise MovedError
            workspace = self.peek(record)
            parts.placements.held[workspace_id] = placement
            try:
                parts.stays[workspace_id], unfinished = await arriving.prepare(parts, workspace, placement)
            except BaseException:
                parts.placements.drop(placement)
                raise
            if workspace.state != "deleted":
                self._loaded[workspace_id] = workspace
            await arriving.go_on(parts, workspace, unfinished)
            return workspace

    async def _as_they_are(self, records: list[WorkspaceRecord]) -> list[Workspace]:
        """What exists only in their owners' memory is asked for."""
        parts, found = self._parts, {one.id: self.peek(one) for one in records}
        found |= {one: parts.stays[one].workspace for one in found.keys() & parts.stays.keys()}
        placements = await parts.placements.read(found.keys() - parts.stays.keys())

        async def glance(node_id: str) -> None:
            ids = [one.id for one in placements.values() if one.node == node_id]
            answer = await parts.peers.ask(node_id, "glance", _GLANCE_SECONDS, ids=ids) or {}
            for glimpse in _GLIMPSES.validate_json(answer.get("glimpses", "[]")):
                workspace = found[glimpse.record.id] = self._build(glimpse.record)
                workspace.transition, workspace.residency = glimpse.transition, glimpse.residency
                workspace.operations = list(map(OperationHandle, glimpse.operations))

        await asyncio.gather(*map(glance, {one.node for one in placements.values() if one.node} - {parts.me}))
        return list(found.values())

    async def _answer_glance(self, asked: Frame, line: Line) -> None:
        ours = (self._parts.stays[one].workspace for one in asked["ids"] if one in self._parts.stays)
        glimpses = [
            _Glimpse(
                one.record, one.transition, one.residency, [first.record for first in one.operations[:1]]
            )
            for one in ours
        ]
        await line.send({"glimpses": _GLIMPSES.dump_json(glimpses)})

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
