"""What the home's disk is used for."""

from pydantic import Field

from keyvm.models.base import Reply, Request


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
