"""Moving workspaces off a node, with their memory, and waking them on the next."""

import asyncio
import contextlib
import logging

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import MachineError
from keyvm.server.cluster.network.peers import Frame, Line
from keyvm.server.cluster.ownership import handover
from keyvm.server.cluster.ownership.handover import TAKE, TAKE_SECONDS
from keyvm.server.cluster.ownership.registry import NodeRegistry
from keyvm.server.cluster.parts import JobReserved, OwnedWorkspace, Parts
from keyvm.workspaces.controller import Turn, WorkspaceController

_TRIES = 3
_WAKES = 200
_WAKE_AGAIN_SECONDS = 1
_WATCH_SECONDS = 60
_WATCH_AGAIN_SECONDS = 2
_log = logging.getLogger(__name__)


class Evacuator:
    def __init__(self, parts: Parts, registry: NodeRegistry) -> None:
        self._parts = parts
        self._registry = registry
        parts.peers.route(TAKE, self._answer_take)
        parts.events.subscribe(
            JobReserved, lambda event: parts.tasks.spawn(self.watch(event.owned, event.job_id))
        )

    async def _take(self, workspace_id: str, wakes: bool) -> bool:
        with contextlib.suppress(KeyvmError):
            workspace = await self._registry.acquire(workspace_id, is_sent=True)
            if wakes:
                self._parts.tasks.spawn(self._wake(workspace))
            return True
        return False

    async def _answer_take(self, asked: Frame, line: Line) -> None:
        await line.send({"is_done": True} if await self._take(asked["workspace_id"], asked["wakes"]) else {})

    async def _wake(self, workspace: WorkspaceController) -> None:
        """Wake a workspace that has arrived, so that its commands continue. It may wait for room."""
        for _ in range(_WAKES):
            with contextlib.suppress(KeyvmError):
                workspace.note_use()
                await workspace.run(lambda turn: turn.machine.wake_if_running())
            if workspace.has_left:
                return await self.send(workspace.id, wakes=True)
            if workspace.machine or not workspace.state == workspace.record.desired_state == "running":
                break
            await asyncio.sleep(_WAKE_AGAIN_SECONDS)
        return None

    async def send(self, workspace_id: str, *, wakes: bool) -> None:
        """Have the right node acquire the workspace, and run its unfinished operations."""
        parts = self._parts
        for _ in range(_TRIES):
            if (node_id := await self._registry.node_for(workspace_id)) != parts.me:
                if await parts.peers.ask(node_id, TAKE, TAKE_SECONDS, workspace_id=workspace_id, wakes=wakes):
                    return
            elif await self._take(workspace_id, wakes and parts.members.me.is_open):
                return

    async def evacuate(self, owned: OwnedWorkspace) -> None:
        """Move the workspace off this node. After KeyvmError, MachineError or OSError it stays here."""
        parts = self._parts
        workspace = owned.workspace

        async def move_off(turn: Turn) -> None:
            if workspace.has_left or workspace.state == "deleted" or workspace.record.purpose == "scratch":
                return
            was_awake = workspace.residency == "resident"
            # The operator has asked for the node to be emptied, as with `keyvm stop`.
            await turn.machine.save(force=True)
            has_work = was_awake or parts.workspaces.operations.live_of(workspace.id)
            await handover.give(parts, owned, None)
            await turn.end()
            _log.info("a workspace was moved off", extra={"fields": {"workspace_id": workspace.id}})
            if has_work:
                await self.send(workspace.id, wakes=was_awake)

        await workspace.run(move_off)

    async def watch(self, owned: OwnedWorkspace, job_id: str) -> None:
        """Evacuate the workspace if a drain or an operator stops its Nomad allocation."""
        parts = self._parts
        serial = 0
        while job_id in owned.placement.jobs and not owned.workspace.has_left:
            try:
                nodes, serial = await parts.nomad.allocations(job_id, serial, _WATCH_SECONDS)
                if parts.me not in nodes and job_id in owned.placement.jobs:
                    await parts.refresh_me()
                    await self.evacuate(owned)
                    return
            except (KeyvmError, MachineError, OSError):
                serial = 0
                await asyncio.sleep(_WATCH_AGAIN_SECONDS)
