"""Keeping the lease, and holding every machine still while the node is without it."""

import asyncio
import contextlib
import logging
from dataclasses import replace

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import MachineError
from keyvm.server.cluster.database.members import LostError
from keyvm.server.cluster.parts import Parts
from keyvm.workspaces.controller import Turn, WorkspaceController

_LOOK_SECONDS = 0.1
_SAVING_SECONDS = 120
_log = logging.getLogger(__name__)


class Isolation:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._paused: set[WorkspaceController] = set()
        self.is_given_up = False

    async def keep_lease(self) -> None:
        parts = self._parts
        with contextlib.suppress(LostError):
            while True:
                await asyncio.sleep(parts.members.beat_seconds)
                parts.members.me = replace(parts.members.me, at_work=parts.services.billing.limits.counts())
                await parts.members.renew()
        _log.error("the cluster has given this node up")
        self.is_given_up = parts.is_stopping = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SAVING_SECONDS):
                while self._paused or any(owned.workspace.machine for owned in parts.owned.values()):
                    await asyncio.sleep(_LOOK_SECONDS)
        parts.services.exit()

    async def keep_watch(self) -> None:
        """Pause machines when the lease ends. This has its own loop, since a renewal may hang."""
        parts = self._parts
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            for owned in () if parts.members.has_lease else parts.owned.values():
                if (workspace := owned.workspace).machine and workspace not in self._paused:
                    self._paused.add(workspace)
                    # All of a guest's connections pass through this link.
                    if workspace.agent:
                        workspace.agent.close()
                    parts.tasks.spawn(self._pause(workspace))

    async def _pause(self, workspace: WorkspaceController) -> None:
        """Freeze the machine until the lease returns, or save it if the node is given up.

        What is saved is used only if no other node has resumed the workspace.
        """
        members = self._parts.members
        _log.warning(
            "pausing a machine for want of a lease", extra={"fields": {"workspace_id": workspace.id}}
        )

        async def pause(turn: Turn) -> None:
            was_awake = workspace.residency == "resident"
            await turn.machine.freeze(drains=False)
            while not members.has_lease and not self.is_given_up:
                await asyncio.sleep(_LOOK_SECONDS)
            if self.is_given_up:
                workspace.retire()
                with contextlib.suppress(KeyvmError, MachineError, OSError):
                    await turn.machine.save(force=True)
                    await workspace.runtime.make_durable(workspace.folder)
                await turn.machine.switch_off()
            elif was_awake:
                await turn.machine.wake()

        try:
            await workspace.run(pause)
        finally:
            self._paused.remove(workspace)
