"""Making a workspace's machine from its template."""

from dataclasses import replace
from pathlib import Path

from keyvm.resources.templates.catalog import Catalog
from keyvm.resources.templates.sources import Sources
from keyvm.runtimes.contract import Blueprint
from keyvm.runtimes.images.progress import Report, kept_alive
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.config import attachments, mounts
from keyvm.workspaces.config.shapes import require_abilities, shape_of
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.machine.drafts import fill_folder
from keyvm.workspaces.machine.host import Host
from keyvm.workspaces.machine.sizing import todays_agent


class TemplateMachines:
    def __init__(self, host: Host, catalog: Catalog, sources: Sources) -> None:
        self._host = host
        self._catalog = catalog
        self._sources = sources

    async def create(self, workspace: WorkspaceController, report: Report) -> None:
        """Choose the runtime, and fill the workspace's folder with a copy of its template's machine."""
        async with kept_alive(report) as steady:
            await self._create(workspace, steady)

    async def _create(self, workspace: WorkspaceController, report: Report) -> None:
        runtime = (await self._host.runtimes.choose(report)).runtime

        def planned(record: WorkspaceRecord) -> WorkspaceRecord:
            return self.with_immutable_paths(workspace, replace(record, runtime=runtime.name))

        record = planned(workspace.record)
        require_abilities(record, self._host.private_folders)
        base = await self._sources.base(
            runtime,
            self._catalog.version_of(record),
            record.image,
            report,
            for_desktop=bool(record.computer_use),
        )
        shape = shape_of(record)
        applied = {
            "cpus": shape.cpus,
            "memory_mib": shape.memory_mib,
            "disk_gib": shape.disk_gib,
            "agent": todays_agent(workspace.home),
            "mounts": mounts.generation_of(record),
        }
        await workspace.update(
            lambda record: replace(
                planned(record), defaults=base.defaults, base=base.folder.name, applied=applied
            )
        )
        snapshot = await self.snapshot_for(workspace, await runtime.blueprint(base, shape, report), report)
        await fill_folder(runtime, workspace.folder, lambda draft: runtime.instantiate(snapshot, draft))

    async def snapshot_for(
        self, workspace: WorkspaceController, blueprint: Blueprint, report: Report
    ) -> Path:
        version = self._catalog.version_of(workspace.record)
        with_services = workspace.record.purpose != "scratch"
        return await self._sources.snapshot(
            workspace.runtime, version, blueprint, report, with_services=with_services
        )

    def with_immutable_paths(
        self, workspace: WorkspaceController, record: WorkspaceRecord
    ) -> WorkspaceRecord:
        """Add the immutable paths, except for a build, which may change all, and a copy, which has them."""
        version = self._catalog.version_of(record)
        if version.immutable_paths and (record.purpose != "scratch" or workspace.principal.is_file_first):
            images = self._sources.images.relative_to(workspace.home)
            return attachments.follow(record, self._catalog.newest_like(version, record), images)
        return record
