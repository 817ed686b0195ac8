"""Where workspaces' files are kept, and who works on them. On a single host, all is here already."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from keyvm.errors import KeyvmError
from keyvm.models.workspaces import OperationResult
from keyvm.store.records import BuildRecord, CheckpointRecord

if TYPE_CHECKING:
    from keyvm.workspaces.controller import Workspace


class MovedError(KeyvmError):
    """Another node of the cluster has it, and the request belongs there."""

    def __init__(self, node_id: str | None = None) -> None:
        super().__init__(
            "service_unavailable",
            "It is moving between nodes.",
            reason="moved",
            hint="Send the request again.",
            retryable=True,
        )
        self.node_id = node_id


class Keeping:
    @property
    def has_say(self) -> bool:
        """False while another daemon may have taken over this one's workspaces."""
        return True

    def require_owner(self, workspace: "Workspace") -> None:
        """Raise MovedError unless this object is the one through which the workspace is changed."""

    async def bring(self, workspace: "Workspace") -> None:
        """Afterwards its folder and its checkpoints are on this host. The caller holds its lock."""

    async def bring_images(self, names: Iterable[str]) -> None: ...

    async def publish_image(self, name: str) -> None: ...

    async def make_durable(self, workspace: "Workspace") -> bool:
        """Of one that is saved. False if it has run again before that was done."""
        return await workspace.runtime.make_durable(workspace.folder)

    async def secure(self, workspace: "Workspace", checkpoint: CheckpointRecord | None = None) -> None:
        """A new checkpoint, or else a new folder, is on this host's disk. The caller holds the lock."""

    def has_untold_loss(self, workspace: "Workspace") -> bool:
        """Its host failed. A read or a copy before its next start would hide what that cost."""
        return False

    async def note_start(self, workspace: "Workspace", result: OperationResult) -> None:
        """Adds to the result what has been lost since it last ran."""

    async def note_command(self, workspace: "Workspace", session_id: str) -> None:
        """Before its machine hears of it."""

    def take_build(self, build: BuildRecord) -> BuildRecord | None:
        """Return the record to store if this daemon is the one to run the build."""
        return build

    async def bring_log(self, build: BuildRecord, log: Path) -> None:
        """Raises MovedError if the build is another daemon's."""

    async def publish_log(self, log: Path) -> None: ...
