"""Counting a frozen machine with the memory that it holds, which is called shrinking it.

A note in its folder tells the next daemon. That daemon would otherwise wake every machine that it adopts, and
these could together grow past the host's memory.
"""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING

from keyvm.runtimes.contract import Machine

if TYPE_CHECKING:
    from keyvm.workspaces.controller import WorkspaceController
    from keyvm.workspaces.machine.admission import Admission

_NOTE = "shrunk"


async def shrink(workspace: WorkspaceController, machine: Machine, admission: Admission) -> None:
    # Where memory cannot be measured, as on macOS, the machine goes on counting with its whole size.
    with contextlib.suppress(OSError):
        mib = await asyncio.to_thread(machine.held_mib)
        (workspace.folder / _NOTE).write_text(f"{machine.pid} {mib}")
        admission.shrink(workspace, mib)


def adopt(workspace: WorkspaceController, machine: Machine, admission: Admission) -> None:
    with contextlib.suppress(FileNotFoundError):
        pid, _, mib = (workspace.folder / _NOTE).read_text().partition(" ")
        if pid == str(machine.pid) and mib:
            admission.shrink(workspace, int(mib))


async def readmit(workspace: WorkspaceController, admission: Admission) -> None:
    await admission.admit_soon(workspace, admission.promised[workspace])
    (workspace.folder / _NOTE).unlink(missing_ok=True)


def release(workspace: WorkspaceController, admission: Admission) -> None:
    """Give back the memory of a machine that has ended, whether or not it was shrunk."""
    if admission.is_shrunk(workspace):
        (workspace.folder / _NOTE).unlink(missing_ok=True)
    admission.release(workspace)
