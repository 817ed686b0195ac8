"""The note that lets the next daemon leave a machine frozen, which has given up its unused memory.

A daemon wakes the machines that it adopts, and these could together grow past the host's memory.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from keyvm.runtimes.contract import Machine

if TYPE_CHECKING:
    from keyvm.workspaces.controller import WorkspaceController


def _note(workspace: WorkspaceController) -> Path:
    return workspace.folder / "shrunk"


def write(workspace: WorkspaceController, machine: Machine, mib: int) -> None:
    _note(workspace).write_text(f"{machine.pid} {mib}")


def read(workspace: WorkspaceController, machine: Machine) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        pid, _, mib = _note(workspace).read_text().partition(" ")
        if pid == str(machine.pid) and mib:
            return int(mib)
    return None


def remove(workspace: WorkspaceController) -> None:
    _note(workspace).unlink(missing_ok=True)
