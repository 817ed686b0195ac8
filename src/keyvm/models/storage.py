"""What the home's disk is used for, and copies of what is on it."""

from pydantic import Field

from keyvm.models.base import Reply, Request
from keyvm.models.workspaces import Key, WorkspaceView


class PruneRequest(Request):
    all: bool = Field(
        False, description="Also the cache of build steps, templates' snapshots, and the last day's uploads"
    )
    dry_run: bool = False


class Amount(Reply):
    kind: str
    count: int
    bytes: int


class StorageUse(Reply):
    used: list[Amount]
    reclaimable: list[Amount]
    free_bytes: int


class Pruned(Reply):
    removed: list[Amount]


class PathRequest(Request):
    path: str = Field(
        pattern=r"^[^\x00]+$", max_length=4096, description="An absolute path on the daemon's host"
    )


class ImportRequest(PathRequest):
    key: Key | None = Field(None, description="A key to use in place of the exported one")


class Written(Reply):
    path: str
    bytes: int


class Imported(Reply):
    workspace: WorkspaceView
    left_out: list[str] = Field(description="Its volumes, and the secrets that this project lacks")
