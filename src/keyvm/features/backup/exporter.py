"""Exporting a workspace to a file, with all that another home needs to run it."""

import asyncio
from pathlib import Path

from keyvm.features.backup import archive
from keyvm.features.backup.capture import Staging, failures_explained, images_needed, new_place
from keyvm.features.file_first.nodes import EMPTY, blobs_below
from keyvm.models.storage import Written
from keyvm.resources.templates.catalog import Catalog
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import RevisionRecord
from keyvm.workspaces import refusals
from keyvm.workspaces.controller import WorkspaceController


async def export(
    store: Store,
    catalog: Catalog,
    blobs: Blobs,
    images: Path,
    staging: Staging,
    workspace: WorkspaceController,
    path: str,
) -> Written:
    workspace.require_living()
    version = catalog.version_of(workspace.record)
    with failures_explained(path):
        target = await asyncio.to_thread(new_place, path, workspace.home)
        async with staging.stage() as stage, staging.draft_beside(target) as draft:
            captured = await staging.capture(workspace, stage)
            if not captured.folders and not workspace.is_file_first:
                raise refusals.not_running()
            revisions = await store.find(RevisionRecord, workspace_id=workspace.id)
            manifest = archive.Manifest(
                workspace=captured.record,
                checkpoints=captured.checkpoints,
                revisions=[one for one in revisions if one.number <= captured.record.tree_revision],
                template=(version.template, version.record) if version.template and version.record else None,
            )
            blob_names = await asyncio.to_thread(blobs_below, blobs, [one.root for one in manifest.revisions])
            image_names = images_needed(captured.record, captured.folders.values())
            image_names |= {version.record.base} if version.record else set()
            trees: dict[str, Path] = {f"images/{name}": images / name for name in image_names}
            trees |= {f"blobs/{name}": await blobs.fetch(name) for name in blob_names - {EMPTY}}
            await asyncio.to_thread(archive.write, target, draft, manifest, captured.folders | trees)
    return Written(path=str(target), bytes=(await asyncio.to_thread(target.stat)).st_size)
