"""Compressing the memory of workspaces that have long been saved, one at a time."""

import asyncio
import contextlib
import time
from pathlib import Path

from keyvm.runtimes.compression import is_compressed
from keyvm.runtimes.folder import Folder
from keyvm.store.database import Store
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.tasks import log_failure

_LOOKS_IN_A_PERIOD = 4


def _cold_ones(machines: Path, seconds: float) -> list[str]:
    cold = []
    for files in map(Folder, machines.iterdir()):
        with contextlib.suppress(OSError):
            if (
                files.sealed_at() < time.time() - seconds
                and (seal := files.read_seal())
                and not is_compressed(seal)
            ):
                cold.append(files.path.name)
    return cold


async def keep_compressing(store: Store, registry: Registry, after_seconds: float) -> None:
    while True:
        for workspace_id in await asyncio.to_thread(_cold_ones, registry.machines, after_seconds):
            try:
                if record := await store.find_one(WorkspaceRecord, id=workspace_id):
                    workspace = registry.peek(record)
                    await workspace.runtime.compress(workspace.folder)
            except Exception as error:
                log_failure("compressing a workspace's memory", error)
        await asyncio.sleep(after_seconds / _LOOKS_IN_A_PERIOD)
