"""Lending memory to a machine that has stalled, so that it can finish its pause or its wake.

gVisor cannot pause in the midst of a guest's system call, and one call can take all of a workspace's memory.
A loan goes beyond the budget, but never beyond what the host has free, and only one machine has it at a time.
"""

import asyncio
from dataclasses import dataclass

from keyvm.workspaces.controller import Turn, WorkspaceController
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.tasks import Tasks

STEP_MIB = 64
RECHECK_SECONDS = 0.1


@dataclass
class Loans:
    admission: Admission
    tasks: Tasks
    _borrower: WorkspaceController | None = None

    def is_open_to(self, workspace: WorkspaceController) -> bool:
        return not self._borrower or not self._borrower.machine or self._borrower is workspace

    def close(self, workspace: WorkspaceController) -> None:
        if self._borrower is workspace:
            self._borrower = None

    async def lend_step(self, workspace: WorkspaceController) -> None:
        """Wait until the machine may take `STEP_MIB` more."""

        async def close(_: Turn) -> None:
            self.close(workspace)

        while not self.is_open_to(workspace):
            await asyncio.sleep(RECHECK_SECONDS)
        if self._borrower is not workspace:
            self._borrower = workspace
            # The steps that are waiting for the pause come first, and usually give the memory back.
            self.tasks.spawn(workspace.run(close))
        await self.admission.clear_on_host(workspace, STEP_MIB)
