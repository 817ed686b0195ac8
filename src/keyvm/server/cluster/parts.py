"""What the parts of a node share."""

import asyncio
import time
import weakref
from dataclasses import dataclass, field, replace

from keyvm.common.events import Events
from keyvm.common.home import Home
from keyvm.server.api.context import Services
from keyvm.server.cluster.database.members import Members
from keyvm.server.cluster.database.placements import Placements
from keyvm.server.cluster.database.postgres import NodeStore
from keyvm.server.cluster.database.tables import Placement
from keyvm.server.cluster.network.peers import Peers
from keyvm.server.cluster.nomad import Nomad
from keyvm.server.cluster.settings import NodeSettings
from keyvm.server.cluster.storage.bucket import Bucket
from keyvm.server.cluster.storage.images import Images
from keyvm.workspaces.assembly import Workspaces
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.tasks import Tasks


@dataclass(eq=False)
class OwnedWorkspace:
    """A workspace, for as long as this node owns it."""

    workspace: WorkspaceController
    placement: Placement
    # This is taken during the workspace's turn or without one, but never before a turn.
    uploading: asyncio.Lock = field(default_factory=asyncio.Lock)
    asked_at: float = field(default_factory=time.monotonic)
    # This count rises before a machine may change the folder.
    starts: int = 0
    # Captures are numbered, so that a slow upload never replaces a newer one.
    captures: int = 0
    stored_capture: int = 0
    captured_at: float = field(default_factory=time.monotonic)
    has_run_since: bool = True
    # These are the commands that the database has marked as lost.
    lost_commands: set[str] = field(default_factory=set)
    watched_jobs: set[str] = field(default_factory=set)
    is_being_tended: bool = False

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - max(self.asked_at, self.workspace.activity.last_active)


@dataclass(eq=False)
class OwnedVolume:
    placement: Placement
    used_at: float = field(default_factory=time.monotonic)
    has_changed: bool = True


@dataclass(frozen=True)
class JobReserved:
    """Nomad has set memory aside for a machine on this node, with this job."""

    owned: OwnedWorkspace
    job_id: str


@dataclass
class Parts:
    home: Home
    settings: NodeSettings
    store: NodeStore
    members: Members
    placements: Placements
    bucket: Bucket
    images: Images
    nomad: Nomad
    peers: Peers
    events: Events
    services: Services = field(init=False)
    tasks: Tasks = field(default_factory=Tasks)
    owned: dict[str, OwnedWorkspace] = field(default_factory=dict)
    volumes: dict[str, OwnedVolume] = field(default_factory=dict)
    is_stopping: bool = False
    _locks: weakref.WeakValueDictionary[str, asyncio.Lock] = field(
        default_factory=weakref.WeakValueDictionary
    )

    @property
    def me(self) -> str:
        return self.members.me.id

    @property
    def workspaces(self) -> Workspaces:
        return self.services.workspaces

    async def refresh_me(self) -> None:
        """Read this node's state from Nomad. Others learn it with the next renewal of the lease."""
        name, is_open = await self.nomad.node(self.me)
        self.members.me = replace(self.members.me, name=name, is_open=is_open and not self.is_stopping)

    def lock(self, subject_id: str) -> asyncio.Lock:
        """Return the lock for acquiring a workspace or volume, or dropping its files from the cache."""
        return self._locks.setdefault(subject_id, asyncio.Lock())

    def require_owned(self, workspace: WorkspaceController) -> OwnedWorkspace:
        owned = self.owned.get(workspace.id)
        if not owned or owned.workspace is not workspace:
            raise MovedError
        return owned
