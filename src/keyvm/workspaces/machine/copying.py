"""Choosing how a machine is copied for a fork, a checkpoint or an export, and leaving it as it was."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import CopiesEarly
from keyvm.workspaces import refusals
from keyvm.workspaces.machine.disk_space import require_disk_space
from keyvm.workspaces.machine.losses import NotSavableError
from keyvm.workspaces.machine.state import Awake

if TYPE_CHECKING:
    from keyvm.workspaces.controller import WorkspaceController
    from keyvm.workspaces.machine.driver import MachineDriver
    from keyvm.workspaces.machine.host import Host


@dataclass(frozen=True)
class Copier:
    workspace: WorkspaceController
    driver: MachineDriver
    host: Host

    async def copy_to(self, folder: Path, *, for_forks: bool, lasts: bool) -> None:
        workspace = self.workspace
        runtime = workspace.runtime
        if self.host.backend.has_unreported_loss(workspace):
            raise refusals.resume_required()
        require_disk_space(folder)
        was_awake = isinstance(workspace.machine_state, Awake)
        had_process = bool(workspace.machine)
        shares_disk = lasts and self.host.backend.keeps_disks and runtime.can_share_disk(workspace.folder)
        saves_first = shares_disk and self._may_restart()
        try:
            with workspace.activity.copies.add(None):
                async with contextlib.nullcontext() if saves_first else self._copying_early(folder):
                    at_risk = await self.driver.freeze_for_image()
                if not at_risk and (saves_first or (for_forks and await self._is_quicker_saved())):
                    await self._save_for_a_moment()
                if workspace.machine:
                    await workspace.machine.copy_to(folder)
                else:
                    if shares_disk:
                        await self.driver.close_reader()
                        await runtime.share_disk(workspace.folder)
                    await runtime.clone(workspace.folder, folder)
        finally:
            if had_process:
                await self._bring_back(was_awake=was_awake, in_next_turn=for_forks)

    def _copying_early(self, folder: Path) -> contextlib.AbstractAsyncContextManager[None]:
        state = self.workspace.machine_state
        if (
            isinstance(state, Awake)
            and isinstance(state.machine, CopiesEarly)
            and self.host.backend.keeps_disks
        ):
            return state.machine.copying_early(folder)
        return contextlib.nullcontext()

    def _may_restart(self) -> bool:
        """Tell whether the machine can be saved and restored without anybody noticing."""
        activity = self.workspace.activity
        # The new process would cut the workspace's connections.
        is_connected = activity.calls or activity.views or self.host.egress.has_connections(self.workspace)
        # A shrunk machine might find no room to be restored.
        return not is_connected and not self.driver.is_shrunk

    async def _is_quicker_saved(self) -> bool:
        machine = self.workspace.machine
        return machine is not None and self._may_restart() and await machine.is_quicker_saved()

    async def _save_for_a_moment(self) -> None:
        """Save the machine and keep its memory set aside. Copies of a saved machine share more with it."""
        workspace = self.workspace
        admission = self.host.admission
        if not workspace.machine:
            return
        promised = admission.promised[workspace]
        use = admission.uses.get(workspace)
        with contextlib.suppress(NotSavableError):
            await self.driver.write_image()
            admission.assume(workspace, promised, use)

    async def _bring_back(self, *, was_awake: bool, in_next_turn: bool) -> None:
        """Restore or wake the machine. Forks need not wait for a restore, if it is left to the next turn."""
        workspace = self.workspace
        if workspace.machine:
            if was_awake:
                with contextlib.suppress(KeyvmError):
                    await self.driver.wake()
        elif in_next_turn:
            wake = workspace.run(lambda turn: turn.machine.wake_if_running(then_freeze=not was_awake))
            self.host.tasks.spawn(wake)
        else:
            await self.driver.wake_if_running(then_freeze=not was_awake)
