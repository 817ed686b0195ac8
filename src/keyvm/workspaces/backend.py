"""Where workspaces' files are kept, and which daemon works on them.

This class answers for a single host, where everything is here already. A cluster's node subclasses it.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import OperationResult
from keyvm.store.records import BuildRecord, CheckpointRecord

if TYPE_CHECKING:
    from keyvm.workspaces.controller import WorkspaceController


class MovedError(KeyvmError):
    """Another node of the cluster owns the workspace, and the request belongs there."""

    def __init__(self, node_id: str | None = None) -> None:
        super().__init__(
            "service_unavailable",
            "It is moving between nodes.",
            reason="moved",
            hint="Send the request again.",
            retryable=True,
        )
        self.node_id = node_id


class Backend:
    # Disks stay on this host, so they may be copied while they run, and be split into layers.
    keeps_disks = True

    @property
    def has_lease(self) -> bool:
        """Return False while another daemon may have taken over this one's workspaces."""
        return True

    def require_owner(self, workspace: WorkspaceController) -> None:
        """Raise MovedError unless this controller is the one through which the workspace is changed."""

    async def download(self, workspace: WorkspaceController) -> None:
        """Fetch the folder and the checkpoints of a remote workspace. The caller has its turn."""

    async def download_images(self, names: Iterable[str]) -> None: ...

    async def upload_image(self, name: str) -> None: ...

    async def make_durable(self, workspace: WorkspaceController) -> bool:
        """Make a saved machine survive a failure of the host. Return False if it has run again meanwhile."""
        return await workspace.runtime.make_durable(workspace.folder)

    async def upload(
        self, workspace: WorkspaceController, checkpoint: CheckpointRecord | None = None
    ) -> None:
        """Copy a new checkpoint, or else a new folder, off this host. The caller has the workspace's turn."""

    def has_unreported_loss(self, workspace: WorkspaceController) -> bool:
        """Tell whether its host has failed since its last start. A read or a copy would hide that."""
        return False

    async def note_start(self, workspace: WorkspaceController, result: OperationResult) -> None:
        """Add to a start's result what the workspace has lost since it last ran."""

    async def note_command(self, workspace: WorkspaceController, session_id: str) -> None:
        """Remember a command's id, before the machine hears of the command."""

    def claim_build(self, build: BuildRecord) -> BuildRecord | None:
        """Return the record to store if this daemon is the one to run the build."""
        return build

    async def download_log(self, build: BuildRecord, log: Path) -> None:
        """Fetch a finished build's log. Raise MovedError if the build is another daemon's."""

    async def upload_log(self, log: Path) -> None: ...
