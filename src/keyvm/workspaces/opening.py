"""Opening a key: making its record, or bringing that up to date with the request."""

from dataclasses import dataclass

from keyvm.errors import KeyvmError, not_for_mode
from keyvm.models.trees import ROOT
from keyvm.models.workspaces import OpenRequest
from keyvm.runtimes.abilities import PROFILES
from keyvm.runtimes.choice import Runtimes
from keyvm.store.records import WorkspaceRecord
from keyvm.templates.catalog import FROM_IMAGE, Catalog, Version
from keyvm.workspaces import attachments, computer_use, mounts, shapes
from keyvm.workspaces.attachments import Stored
from keyvm.workspaces.egress import Egress
from keyvm.workspaces.environment import Environment
from keyvm.workspaces.lifecycle import Lifecycle
from keyvm.workspaces.pool import Pool
from keyvm.workspaces.receipts import Attempt, Outcome
from keyvm.workspaces.records import blank, configured_like
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.shapes import Size
from keyvm.workspaces.volumes import Attaching, new_among
from keyvm.workspaces.workspace import Workspace


@dataclass(frozen=True)
class Opener:
    organization_id: str
    project_id: str
    # `template_test` may open a version that is not published.
    purpose: str = "standard"


@dataclass
class Opening:
    registry: Registry
    lifecycle: Lifecycle
    egress: Egress
    catalog: Catalog
    environment: Environment
    attaching: Attaching
    runtimes: Runtimes
    pool: Pool
    host_mib: int

    async def find_model(self, project_id: str, id_or_key: str) -> Workspace:
        return await self.registry.look_at_key(project_id, id_or_key) or await self.registry.look_at(
            project_id, id_or_key
        )

    async def open(
        self, opener: Opener, request: OpenRequest, model: Workspace | None, attempt: Attempt | None
    ) -> Outcome:
        is_test = opener.purpose == "template_test"
        if not (is_test and request.key.startswith("sf:test:")):
            shapes.check_keys(request.key)
        shapes.check_request(request)
        self.lifecycle.limits.require_standing(opener.project_id)
        version = FROM_IMAGE
        if not request.image:
            version = self.catalog.resolve(opener.organization_id, request.template, or_unpublished=is_test)
        volumes = self.attaching.entries(opener.organization_id, opener.project_id, request.volumes or {})
        async with self.lifecycle.lock((opener.project_id, request.key)):
            if workspace := await self.lifecycle.find_living(opener.project_id, request.key):
                if is_test:
                    raise shapes.key_in_use(request.key)
                if workspace.state != "running" and not workspace.is_file_first:
                    self.lifecycle.limits.require_slot(workspace)
                await self._reopen(workspace, request, version, volumes)
                return await self.lifecycle.resume(workspace, attempt, kind="open")
            record = self._new(opener, request, model, version, volumes)
            if record.mode == "processful":
                self.lifecycle.limits.require_slots(opener.project_id)
            workspace = self.pool.take(record) or self.registry.add(record)
            return await self.lifecycle.aim(workspace, "open", attempt, created=True)

    def _new(
        self,
        opener: Opener,
        request: OpenRequest,
        model: Workspace | None,
        version: Version,
        volumes: list[Stored],
    ) -> WorkspaceRecord:
        if model:
            record = configured_like(model.record, request.key)
            record.attachments = attachments.attached(record, "volume")
            record.template_version.pop("immutable_version", None)
            if request.template or request.image:
                record.inputs = {}
        else:
            size = shapes.default_size(version.settings, self.host_mib)
            record = blank(opener.project_id, request.key, self.runtimes.wanted, version, size)
        record.runtime, record.purpose = self.runtimes.wanted, opener.purpose
        record.lifetime, record.mode = request.lifetime or record.lifetime, request.mode or record.mode
        self._take_machine(record, request, version)
        for path in self.catalog.version_of(record).immutable_paths:
            if covered := [one for one in volumes if attachments.overlap(one["mount_path"], path)]:
                message = f"{covered[0]['mount_path']} overlaps the immutable path {path}."
                raise shapes.invalid("volumes", "invalid_mount", message, "Choose another path.")
        record.attachments += new_among(record, volumes)
        if record.mode == "file_first":
            self._require_file_first(record, request)
        if request.computer_use:
            computer_use.require_available(record, self.catalog)
        record.inputs, record.secrets = self.environment.choose(record, request.inputs, request.secrets)
        _take_policies(record, request)
        return record

    def _require_file_first(self, record: WorkspaceRecord, request: OpenRequest) -> None:
        if "volumes" not in PROFILES[self.runtimes.likely].abilities:
            message = f"The {self.runtimes.likely} runtime cannot run file-first workspaces."
            raise shapes.invalid(
                "mode", "mode_not_available", message, "Leave mode out, or use qemu or gvisor."
            )
        given = {
            "mounts": record.mounts,
            "volumes": record.attachments or request.volumes,
            "an idle policy": request.idle_policy,
            "elastic memory": Size.of(record).changed(request.caps, self.host_mib).memory_mib_held,
        }
        if unsupported := [name for name, value in given.items() if value]:
            raise not_for_mode("file_first", unsupported[0], "validation_failed")
        if any(attachments.overlap(path, ROOT) for path in self.catalog.version_of(record).immutable_paths):
            message = f"The template has an immutable path where the tree would be, at {ROOT}."
            raise KeyvmError("conflict", message, reason="layout_unsupported", hint="Use another template.")

    def _take_machine(self, record: WorkspaceRecord, request: OpenRequest, version: Version) -> None:
        size = Size.of(record).changed(request.caps, self.host_mib)
        if request.mounts is not None:
            record.mounts = mounts.to_store(request.mounts)
        if request.template or request.image:
            version.store_in(record)
            record.image, record.attachments = request.image, attachments.attached(record, "volume")
        size.store_in(record)

    async def _reopen(
        self, workspace: Workspace, request: OpenRequest, version: Version, volumes: list[Stored]
    ) -> None:
        """Every refusal comes before the first change."""
        record = workspace.record
        for name in ("lifetime", "mode"):
            if getattr(request, name) not in (None, getattr(record, name)):
                message = f"The workspace's {name} is {getattr(record, name)}, and never changes."
                raise KeyvmError("conflict", message, reason=f"{name}_mismatch", hint=f"Leave {name} out.")
        if request.retention:
            shapes.require_persistent(record, "retention")
        if workspace.is_file_first:
            self._require_file_first(record, request)
        elif workspace.state == "failed" and not workspace.has_disk:
            # It never had a disk, so the request that failed can be corrected.
            self._take_machine(record, request, version)
        if request.computer_use:
            computer_use.require_available(record, self.catalog)
        shapes.require_same_image(request, record)
        mounts.require_same_mounts(request.mounts, record)
        size = self._next_size(workspace, request)
        chosen = self.environment.choose(record, request.inputs, request.secrets)
        await self.attaching.attach(workspace, volumes)
        record.inputs, record.secrets = chosen
        if size:
            size.store_in(record)
            workspace.has_untold_size = True
        _take_policies(record, request)
        computer_use.end_views_if_off(workspace, self.catalog)
        if request.egress:
            self.egress.on_policy_change(workspace)

    def _next_size(self, workspace: Workspace, request: OpenRequest) -> Size | None:
        record = workspace.record
        if Size.of(record).changed(request.caps, self.host_mib) == Size.of(record):
            return None
        if not workspace.has_disk and not workspace.is_file_first:
            message = "The workspace is being made with other caps."
            raise KeyvmError(
                "conflict", message, reason="operation_in_progress", hint="Resize it once it runs."
            )
        return shapes.resized(record, request.caps, self.host_mib)


def _take_policies(record: WorkspaceRecord, request: OpenRequest) -> None:
    if request.retention:
        shapes.require_persistent(record, "retention")
        record.retention_days = request.retention.delete_after_idle_days
    if request.egress:
        record.egress = request.egress.model_dump()
    if request.labels is not None:
        record.labels = request.labels
    if request.computer_use is not None:
        record.computer_use = request.computer_use
    record.idle_policy = request.idle_policy or record.idle_policy
