"""The questions that the core asks of whoever keeps the accounts, before it uses compute."""

from typing import Protocol

from keyvm.workspaces.controller import WorkspaceController


class Limits(Protocol):
    """Each method refuses by raising KeyvmError."""

    def require_standing(self, project_id: str) -> None:
        """Check that the project may use compute at all."""

    def require_slots(self, project_id: str, count: int = 1) -> None:
        """Check that new workspaces may start. Await nothing between this and `Dispatcher.holding_slots`."""

    def require_slot(self, workspace: WorkspaceController) -> None:
        """Check that a workspace which exists may be put to work."""
