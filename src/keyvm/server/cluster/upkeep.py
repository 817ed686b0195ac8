"""What a node does again and again: notice changes, upload what is behind, and let go of what is idle."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import MachineError
from keyvm.server.cluster.ownership import handover
from keyvm.server.cluster.ownership.admission import NodeAdmission
from keyvm.server.cluster.ownership.registry import NodeRegistry
from keyvm.server.cluster.parts import OwnedWorkspace, Parts
from keyvm.server.cluster.storage import upload, volumes
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.machine.state import Reading

# A request that has found a workspace has begun its work on it by then.
_SETTLING_SECONDS = 1
_UPLOADS_AT_ONCE = 2
_AGAIN_SECONDS = 5
_log = logging.getLogger(__name__)


async def repeat(parts: Parts, work: Callable[[], Awaitable[None]], seconds: float) -> None:
    is_failing = False
    while True:
        await asyncio.sleep(seconds)
        if parts.members.has_lease and not parts.is_stopping:
            try:
                await work()
                is_failing = False
            except Exception as error:
                if not isinstance(error, KeyvmError | MachineError | OSError):
                    _log.exception("a round failed")
                elif not is_failing:
                    _log.warning("a round failed: %s", error)
                is_failing = True


class Upkeep:
    def __init__(self, parts: Parts, registry: NodeRegistry, admission: NodeAdmission) -> None:
        self._parts = parts
        self._registry = registry
        self._admission = admission
        self._uploads = asyncio.Semaphore(_UPLOADS_AT_ONCE)

    async def watch_others(self) -> None:
        for name in await self._parts.members.remove_expired():
            _log.error("a node is lost", extra={"fields": {"node": name}})
        self._parts.peers.close_lost_lines()

    async def acquire_assigned(self) -> None:
        """Acquire what an earlier daemon owned, and what was handed over without a message arriving."""
        parts = self._parts
        for placement in sorted(await parts.placements.ours(), key=lambda one: one.kind != "volume"):
            if placement.id not in parts.owned and placement.id not in parts.volumes:
                with contextlib.suppress(MovedError):
                    if placement.kind == "volume":
                        await self._take_volume(placement.id)
                    elif (workspace := await self._registry.acquire(placement.id)).machine:
                        self._admission.watch_jobs(parts.require_owned(workspace))

    async def _take_volume(self, volume_id: str) -> None:
        parts = self._parts
        async with parts.lock(volume_id):
            placement = (await parts.placements.read([volume_id])).get(volume_id)
            if placement and placement.node == parts.me and volume_id not in parts.volumes:
                if placement.last_node == parts.me:
                    await volumes.hold(parts, placement)
                else:
                    await parts.placements.release(placement)

    async def tend_volumes(self) -> None:
        for owned in list(self._parts.volumes.values()):
            await volumes.release_if_unused(self._parts, owned)

    async def tend_workspaces(self) -> None:
        for owned in self._parts.owned.values():
            if not owned.is_being_tended and (work := self._due(owned)):
                owned.is_being_tended = True
                self._parts.tasks.spawn(self._tend(owned, work))

    async def _tend(
        self, owned: OwnedWorkspace, work: Callable[[Parts, OwnedWorkspace], Awaitable[object]]
    ) -> None:
        try:
            async with self._uploads:
                if not owned.workspace.has_left and self._due(owned) == work:
                    await work(self._parts, owned)
        except (KeyvmError, MachineError, OSError) as error:
            _log.warning("upkeep failed: %s", error, extra={"fields": {"workspace_id": owned.workspace.id}})
            await asyncio.sleep(_AGAIN_SECONDS)
        finally:
            owned.is_being_tended = False

    def _is_at_rest(self, owned: OwnedWorkspace) -> bool:
        workspace = owned.workspace
        services = self._parts.services
        activity = workspace.activity
        is_read = isinstance(workspace.machine_state, Reading)
        is_used = activity.calls or activity.stand_ins or is_read or workspace.is_busy
        has_work = (
            services.workspaces.operations.live_of(workspace.id) or workspace.id in services.revisions.holders
        )
        return (
            not (is_used or has_work or owned.uploading.locked()) and owned.quiet_seconds > _SETTLING_SECONDS
        )

    def _due(self, owned: OwnedWorkspace) -> Callable[[Parts, OwnedWorkspace], Awaitable[object]] | None:
        parts = self._parts
        workspace = owned.workspace
        placement = owned.placement
        is_scratch = workspace.record.purpose == "scratch"
        if workspace.machine:
            is_old = time.monotonic() > owned.captured_at + parts.settings.checkpoint_seconds
            return upload.upload_running if is_old and owned.has_run_since and not is_scratch else None
        if not self._is_at_rest(owned):
            return None
        if not self._registry.is_loaded(workspace):
            return handover.erase_deleted
        if is_scratch:
            return None
        if not placement.is_current and not workspace.is_remote and workspace.folder.exists():
            return upload.upload_at_rest
        is_misplaced = not parts.members.me.is_open or placement.lost_at or placement.jobs
        is_forgotten = owned.quiet_seconds > parts.settings.release_after_seconds
        return (
            _release
            if is_misplaced or (is_forgotten and not parts.workspaces.idle.is_watching(workspace))
            else None
        )


async def _release(parts: Parts, owned: OwnedWorkspace) -> None:
    await owned.workspace.run(lambda _: handover.give(parts, owned, None, unless_wanted=True))
