"""A machine starts only once Nomad has set memory and CPU aside for it, and on that node."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable

from keyvm.common.settings import DaemonSettings
from keyvm.server.cluster.nomad import JOB_PREFIX
from keyvm.server.cluster.ownership import handover
from keyvm.server.cluster.parts import JobReserved, OwnedWorkspace, Parts
from keyvm.server.cluster.storage import volumes
from keyvm.store.records import now
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.events import EvictIfIdle, EvictIfSpare
from keyvm.workspaces.machine.admission import Admission

_MAY_MOVE = ("open", "resume", "fork", "resize")
_LOOK_SECONDS = 0.5
# Nomad gets this long to notice the room that one eviction has made.
_EVICTION_SECONDS = 2


class NodeAdmission(Admission):
    # Nomad counts the whole size of every machine.
    _ways_to_make_room = (EvictIfSpare, EvictIfIdle)

    def __init__(self, settings: DaemonSettings, parts: Parts) -> None:
        super().__init__(settings, parts.events)
        self._parts = parts

    def may_count_use(self, workspace: WorkspaceController) -> bool:
        return False

    def release(self, workspace: WorkspaceController) -> None:
        super().release(workspace)
        with contextlib.suppress(MovedError):
            handover.stop_jobs(self._parts, self._parts.require_owned(workspace))

    def _may_move(self, workspace: WorkspaceController) -> bool:
        """Tell whether another node could finish the workspace's operations from what is stored."""
        running = [one for one in workspace.operations if one.record.state != "queued"]
        is_replacing = any((self._parts.home.checkpoints / one.id).exists() for one in running)
        is_bound = workspace.machine or workspace.record.purpose == "scratch" or is_replacing
        return not is_bound and all(one.kind in _MAY_MOVE for one in running)

    async def admit(
        self, workspace: WorkspaceController, mib: int, keeps_waiting: Callable[[int], bool]
    ) -> bool:
        parts = self._parts
        owned = self._parts.require_owned(workspace)
        # A workspace that has a job was sent here by Nomad, and stays.
        may_move = self._may_move(workspace) and not owned.placement.jobs
        if not workspace.machine and (node_id := await volumes.gather(parts, workspace, may_move=may_move)):
            raise await handover.hand_over(parts, owned, node_id)
        had_mib = self.promised.get(workspace, 0) if workspace.machine else 0
        is_admitted = False
        try:
            may_move = may_move and not volumes.has_company(parts, workspace)
            if await self._reserve(owned, mib, may_move, keeps_waiting):
                if not workspace.machine:
                    await self._note_start(owned)
                is_admitted = await super().admit(workspace, mib, keeps_waiting)
        finally:
            if not workspace.has_left:
                handover.stop_jobs(parts, owned, mib if is_admitted else had_mib)
                self.watch_jobs(owned)
        return is_admitted

    def watch_jobs(self, owned: OwnedWorkspace) -> None:
        for job_id in owned.placement.jobs.keys() - owned.watched_jobs:
            self._events.emit(JobReserved(owned, job_id))
        owned.watched_jobs = set(owned.placement.jobs)

    async def _note_start(self, owned: OwnedWorkspace) -> None:
        """Record that the bucket's copy is out of date, so that losing this host loses something."""
        parts = self._parts
        owned.starts = owned.starts + 1
        changes = {"last_node": parts.me, "hardware": parts.members.me.hardware, "waiting_since": None}
        await parts.placements.change(owned.placement, is_current=False, **changes)

    def _choices(self, owned: OwnedWorkspace, may_move: bool) -> list[str]:
        parts = self._parts
        fitting = (
            [parts.me] if owned.workspace.machine else parts.members.open_nodes(owned.placement.hardware)
        )
        return [one for one in fitting if may_move or one == parts.me]

    async def _reserve(
        self, owned: OwnedWorkspace, mib: int, may_move: bool, keeps_waiting: Callable[[int], bool]
    ) -> bool:
        """Reserve the memory, trying this node first as it has the files. Growth takes another job."""
        parts = self._parts
        workspace = owned.workspace
        placement = owned.placement
        if (lacking := mib - sum(placement.jobs.values())) <= 0:
            return True
        job_id = f"{JOB_PREFIX}{workspace.id}-{secrets.token_hex(3)}"
        mhz = 0 if placement.jobs else workspace.record.cpus * parts.settings.mhz_per_cpu
        stored = parts.placements.change(placement, jobs=placement.jobs | {job_id: lacking})
        parts.tasks.follow(stored)
        asked: list[str] = []
        serial = 0
        is_first = True
        evict_at = 0.0
        while True:
            choices = self._choices(owned, may_move)
            if is_first and parts.me in choices:
                choices = [parts.me]
            if is_new := bool(choices) and choices != asked:
                await parts.nomad.submit(job_id, workspace.id, lacking, mhz, asked := choices)
            if asked:
                nodes, serial = await parts.nomad.allocations(job_id, 0 if is_new else serial, _LOOK_SECONDS)
            else:
                nodes = await asyncio.sleep(0 if is_first else _LOOK_SECONDS, [])
            await stored
            if parts.me in nodes:
                return True
            if nodes:
                raise await handover.hand_over(parts, owned, nodes[0])
            is_first = False
            if self._choices(owned, may_move) in (asked, []):
                if not await self._wait_in_line(owned, keeps_waiting):
                    return False
                if parts.me in asked and time.monotonic() > evict_at and await self._evict_one(workspace):
                    evict_at = time.monotonic() + _EVICTION_SECONDS

    async def _wait_in_line(self, owned: OwnedWorkspace, keeps_waiting: Callable[[int], bool]) -> bool:
        since = owned.placement.waiting_since or now()
        if not owned.placement.waiting_since:
            await self._parts.placements.change(owned.placement, waiting_since=since)
        return keeps_waiting(await self._parts.placements.position(since))

    async def _evict_one(self, workspace: WorkspaceController) -> bool:
        taken = sum(self.promised.values())

        def has_evicted() -> bool:
            return sum(self.promised.values()) < taken

        await self._evict_until(workspace, has_evicted)
        return has_evicted()
