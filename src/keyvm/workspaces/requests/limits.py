"""What the workspace rules ask, and tell, whoever keeps the accounts."""

from typing import Protocol

from keyvm.workspaces.controller import Workspace


class Limits(Protocol):
    """Each raises KeyvmError."""

    def require_standing(self, project_id: str) -> None:
        """Before anything that takes compute."""

    def require_slots(self, project_id: str, count: int = 1) -> None:
        """Before new workspaces start. Await nothing between this and `Lifecycle.holding_slots`."""

    def require_slot(self, workspace: Workspace) -> None:
        """Before one that exists is put to work."""

    def note_start(self, workspace: Workspace) -> None: ...
