"""Importing an exported workspace as a new workspace of this home."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from keyvm.features.backup import archive
from keyvm.features.backup.archive import Manifest
from keyvm.features.backup.capture import Staging, failures_explained
from keyvm.resources.secrets.catalog import Secrets
from keyvm.resources.templates.catalog import Catalog, Version
from keyvm.runtimes import abilities
from keyvm.runtimes.choice import Runtimes
from keyvm.runtimes.host.files import fsync, remove_tree, use
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import BuildRecord, Record, WorkspaceRecord, new_id, now
from keyvm.workspaces.backend import Backend
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config import attachments, shapes
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.requests.open import Opener


@dataclass
class Importer:
    store: Store
    staging: Staging
    registry: Registry
    runtimes: Runtimes
    blobs: Blobs
    backend: Backend
    secrets: Secrets
    catalog: Catalog
    checkpoints: Checkpoints
    dispatcher: Dispatcher
    lifecycle: Lifecycle

    async def import_workspace(
        self, opener: Opener, path: str, key: str | None
    ) -> tuple[WorkspaceController, list[str]]:
        """Return the new, suspended workspace, and the volumes and secrets that it lost."""
        source = Path(path)
        with failures_explained(path), self.blobs.lease():
            manifest = await asyncio.to_thread(archive.read_manifest, source)
            record = _as_new(manifest.workspace, opener.project_id, key or manifest.workspace.key)
            shapes.check_keys(record.key)
            if record.mode == "processful":
                if record.runtime not in abilities.PROFILES:
                    raise archive.not_an_export(source)
                self.runtimes.named(record.runtime)
            async with (
                self.dispatcher.lock((record.project_id, record.key)),
                self.staging.stage() as stage,
            ):
                if await self.lifecycle.is_taken(record.project_id, record.key):
                    raise shapes.key_in_use(record.key)
                await asyncio.to_thread(archive.unpack, source, manifest, stage, self._is_lacking)
                await asyncio.to_thread(self._store_images_and_blobs, stage)
                record, left_out = self._leave_out(record)
                workspace = await self._register(opener, manifest, record, stage)
        await workspace.run(lambda _: self.backend.upload(workspace))
        return workspace, left_out

    def _is_lacking(self, name: str) -> bool:
        kind, _, rest = name.partition("/")
        return kind != "images" or not use(self.runtimes.images_folder / rest.partition("/")[0])

    def _store_images_and_blobs(self, stage: Path) -> None:
        self.runtimes.images_folder.mkdir(parents=True, exist_ok=True)
        for image in stage.glob("images/*/"):
            if not use(self.runtimes.images_folder / image.name):
                image.rename(self.runtimes.images_folder / image.name)
        fsync(self.runtimes.images_folder)
        with self.blobs.batch() as batch:
            for blob in stage.glob("blobs/*"):
                with blob.open("rb") as content, contextlib.closing(batch.draft()) as draft:
                    draft.copy_from(content)
            batch.commit()

    def _leave_out(self, record: WorkspaceRecord) -> tuple[WorkspaceRecord, list[str]]:
        volumes = attachments.attached(record, "volume")
        record = attachments.detached(record, [one["source"] for one in volumes])
        lacking = [name for name in record.secrets if not self.secrets.is_available(record, name)]
        record = replace(record, secrets=[name for name in record.secrets if name not in lacking])
        names = [f"the volume {one['name']}" for one in volumes] + [f"the secret {name}" for name in lacking]
        return record, names

    async def _version(self, organization_id: str, manifest: Manifest) -> Version | None:
        """Find the template version. A new one is unpublished, so it changes no other workspace."""
        if not manifest.template:
            return None
        template, record = manifest.template
        known = self.catalog.versions(organization_id, template.slug)
        for one in known:
            if one.record and (one.record.base, one.record.settings) == (record.base, record.settings):
                return one
        builds = await self.store.find(BuildRecord, organization_id=organization_id, slug=template.slug)
        taken = [one.number for one in known] + [one.target_version for one in builds]
        template = (known and known[0].template) or replace(
            template, id=new_id(), organization_id=organization_id
        )
        number = max(taken) + 1 if taken else record.version
        record = replace(
            record, id=new_id(), template_id=template.id, version=number, recipe=None, published_at=None
        )
        return Version(template.slug, template, record)

    async def _register(
        self, opener: Opener, manifest: Manifest, record: WorkspaceRecord, stage: Path
    ) -> WorkspaceController:
        """Move the folders into place and then store the records, so no record lacks its disk."""
        records: list[Record] = []
        places = {f"machines/{manifest.workspace.id}": self.registry.machines / record.id}
        for checkpoint in manifest.checkpoints:
            records.append(ours := replace(checkpoint, id=new_id(), workspace_id=record.id))
            places[f"checkpoints/{checkpoint.id}"] = self.checkpoints.folder / ours.id
        records += [
            replace(one, id=new_id(), workspace_id=record.id, mark=None) for one in manifest.revisions
        ]
        if (
            (version := await self._version(opener.organization_id, manifest))
            and version.template
            and version.record
        ):
            record = version.applied_to(record)
            await self.backend.upload_image(version.record.base)
            records += [version.template, version.record]
        moved = {stage / name: place for name, place in places.items() if record.mode == "processful"}
        workspace = self.registry.add(record)
        try:
            for staged, place in moved.items():
                place.parent.mkdir(exist_ok=True)
                staged.rename(place)
            await asyncio.to_thread(fsync, *{place.parent for place in moved.values()})
            await workspace.store_facts(*records)
        except Exception:
            self.registry.discard(workspace)
            for place in moved.values():
                await asyncio.to_thread(remove_tree, place)
            raise
        if version and version.template and version.record:
            self.catalog.note(version.template, version.record)
        return workspace


def _as_new(exported: WorkspaceRecord, project_id: str, key: str) -> WorkspaceRecord:
    state: Literal["running", "suspended"] = "running" if exported.mode == "file_first" else "suspended"
    return replace(
        exported,
        id=new_id(),
        project_id=project_id,
        key=key,
        purpose="standard",
        lifetime="persistent",
        observed_state=state,
        desired_state=state,
        attachments=attachments.copied(exported.attachments),
        forked_from=None,
        failure=None,
        suspend_requested_at=None,
        suspend_after_seconds=None,
        last_used_at=now(),
    )
