"""Opening a key: making its record, or bringing that up to date with the request."""

from dataclasses import dataclass, replace
from pathlib import Path

from keyvm.common.errors import KeyvmError, not_for_mode
from keyvm.models.mounts import Mount
from keyvm.models.trees import ROOT
from keyvm.models.workspaces import OpenRequest, WorkspaceView
from keyvm.resources.egress import ceilings
from keyvm.resources.templates.catalog import FROM_IMAGE, Catalog, Version
from keyvm.runtimes.abilities import PROFILES
from keyvm.runtimes.choice import Runtimes
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.config import attachments, mounts, shapes
from keyvm.workspaces.config.attachments import Stored
from keyvm.workspaces.config.environment import Environment
from keyvm.workspaces.config.records import blank, configured_like
from keyvm.workspaces.config.shapes import Size
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop import computer_use
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.operations.resume import Open
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.clearance import Clearance, host_folders_refusal
from keyvm.workspaces.requests.dispatcher import Dispatcher
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.requests.limits import Limits
from keyvm.workspaces.requests.receipts import Attempt, Outcome
from keyvm.workspaces.requests.volumes import VolumeRequests, new_among
from keyvm.workspaces.scratch.pool import Pool


@dataclass(frozen=True)
class Opener:
    clearance: Clearance
    # `template_test` may open a version that is not published.
    purpose: str = "standard"
    # Nobody but the operator has ever been able to use the project's workspaces.
    is_alone: bool = False

    @property
    def organization_id(self) -> str:
        return self.clearance.project.organization_id

    @property
    def project_id(self) -> str:
        return self.clearance.project.id


@dataclass
class OpenRequests:
    registry: Registry
    dispatcher: Dispatcher
    limits: Limits
    lifecycle: Lifecycle
    egress: Egress
    catalog: Catalog
    environment: Environment
    volumes: VolumeRequests
    runtimes: Runtimes
    pool: Pool
    host_mib: int
    private_folders: list[Path]

    async def find_model(self, project_id: str, id_or_key: str) -> WorkspaceController:
        return await self.registry.look_at_key(project_id, id_or_key) or await self.registry.look_at(
            project_id, id_or_key
        )

    async def open(
        self, opener: Opener, request: OpenRequest, model: WorkspaceController | None, attempt: Attempt | None
    ) -> Outcome:
        is_test = opener.purpose == "template_test"
        if not (is_test and request.key.startswith("sf:test:")):
            shapes.check_keys(request.key)
        shapes.check_request(request)
        if request.egress:
            opener.clearance.require_network(request.egress)
        self.limits.require_standing(opener.project_id)
        version = FROM_IMAGE
        if not request.image:
            version = self.catalog.resolve(opener.organization_id, request.template, or_unpublished=is_test)
        volumes = self.volumes.entries(opener.organization_id, opener.project_id, request.volumes or {})
        found = await mounts.find_folders(request.mounts)
        async with self.dispatcher.lock((opener.project_id, request.key)):
            if workspace := await self.lifecycle.find_living(opener.project_id, request.key):
                opener.clearance.require_use(workspace.record)
                if is_test:
                    raise shapes.key_in_use(request.key)
                if workspace.state != "running" and not workspace.is_file_first:
                    self.limits.require_slot(workspace)
                return await self._reopen(opener, workspace, request, version, volumes, found, attempt)
            record = self._new(opener, request, model, version, volumes, found)
            if record.mode == "processful":
                self.limits.require_slots(opener.project_id)
            if outcome := await self.pool.open(record, attempt):
                return outcome
            return await self.dispatcher.create(self.registry.add(record), Open(), attempt)

    def explain_other_template(self, organization_id: str, name: str, found: WorkspaceView) -> str | None:
        """Say so if an existing workspace is not of the template that an open has named."""
        slug, _, number = name.strip().lower().partition("@")
        slugs = {slug, *(version.slug for version in self.catalog.versions(organization_id, slug))}
        has = found.template
        if has.slug in slugs and number in ("", str(has.version)):
            return None
        made_from = found.image or (f"{has.slug}@{has.version}" if has.slug in slugs else has.slug)
        return (
            f"This key's workspace exists already. It was made from {made_from}, and stays so. "
            f"To get one of {name.strip()}, open another key."
        )

    def _new(
        self,
        opener: Opener,
        request: OpenRequest,
        model: WorkspaceController | None,
        version: Version,
        volumes: list[Stored],
        found: mounts.FoundFolders,
    ) -> WorkspaceRecord:
        if model:
            if model.record.deleted_at:
                # The deleted model's secrets are no longer bound to anything that the caller could use.
                opener.clearance.require_secrets(model.record.secrets)
            record = configured_like(model.record, request.key)
            reference = dict(record.template_version)
            reference.pop("immutable_version", None)
            record = replace(
                record,
                attachments=attachments.attached(record, "volume"),
                template_version=reference,
                inputs={} if request.template or request.image else record.inputs,
            )
        else:
            size = shapes.default_size(version.settings, self.host_mib)
            record = blank(opener.project_id, request.key, self.runtimes.wanted, version, size)
        record = replace(
            self._with_machine(record, request, version, found),
            runtime=self.runtimes.wanted,
            purpose=opener.purpose,
            lifetime=request.lifetime or record.lifetime,
            mode=request.mode or record.mode,
            egress=ceilings.narrowed(record.egress, opener.clearance.egress_ceiling).model_dump(),
        )
        for path in self.catalog.version_of(record).immutable_paths:
            if covered := [one for one in volumes if attachments.overlap(one["mount_path"], path)]:
                message = f"{covered[0]['mount_path']} overlaps the immutable path {path}."
                raise shapes.invalid("volumes", "invalid_mount", message, "Choose another path.")
        record = replace(record, attachments=record.attachments + new_among(record, volumes))
        if record.mode == "file_first":
            self._require_file_first(record, request)
        if request.computer_use:
            computer_use.require_available(record, self.catalog)
        record = self.environment.chosen(record, request.inputs, request.secrets, opener.clearance)
        return _with_policies(record, request)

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

    def _with_machine(
        self, record: WorkspaceRecord, request: OpenRequest, version: Version, found: mounts.FoundFolders
    ) -> WorkspaceRecord:
        record = Size.of(record).changed(request.caps, self.host_mib).applied_to(record)
        if request.mounts is not None:
            record = replace(record, mounts=mounts.to_store(request.mounts, found))
        if request.template or request.image:
            volumes = attachments.attached(record, "volume")
            record = replace(version.applied_to(record), image=request.image, attachments=volumes)
            if record.mounts and not version.is_operators_choice(request.template):
                raise host_folders_refusal(
                    f"{version} was not built by the operator, and its code would reach the host's folders.",
                    f"If you trust it, name it as {version}. Otherwise build a version yourself.",
                )
        return record

    async def _reopen(
        self,
        opener: Opener,
        workspace: WorkspaceController,
        request: OpenRequest,
        version: Version,
        volumes: list[Stored],
        found: mounts.FoundFolders,
        attempt: Attempt | None,
    ) -> Outcome:
        def edit(record: WorkspaceRecord) -> WorkspaceRecord:
            if request.replace_mounts and request.mounts is not None:
                record = self._with_other_mounts(opener, record, request.mounts, found)
            record = self._reopened(workspace, record, request, version, found)
            return self.environment.chosen(record, request.inputs, request.secrets, opener.clearance)

        # Every refusal comes before the volumes are attached.
        edit(workspace.record)
        await self.volumes.attach(workspace, volumes)
        outcome = await self.lifecycle.resume(workspace, attempt, Open, edit)
        computer_use.end_views_if_off(workspace, self.catalog)
        if request.egress:
            self.egress.on_policy_change(workspace)
        return outcome

    def _with_other_mounts(
        self, opener: Opener, record: WorkspaceRecord, wanted: list[Mount], found: mounts.FoundFolders
    ) -> WorkspaceRecord:
        if not record.mounts and not opener.is_alone:
            raise host_folders_refusal(
                "Others in the project may have set this workspace up, so it cannot gain the host's folders.",
                "Open a new key with them.",
            )
        record = mounts.replaced(record, wanted, found)
        if record.runtime in PROFILES:
            shapes.require_abilities(record, self.private_folders)
        return record

    def _reopened(
        self,
        workspace: WorkspaceController,
        record: WorkspaceRecord,
        request: OpenRequest,
        version: Version,
        found: mounts.FoundFolders,
    ) -> WorkspaceRecord:
        for name in ("lifetime", "mode"):
            if getattr(request, name) not in (None, getattr(record, name)):
                message = f"The workspace's {name} is {getattr(record, name)}, and never changes."
                raise KeyvmError("conflict", message, reason=f"{name}_mismatch", hint=f"Leave {name} out.")
        if request.replace_mounts and request.mounts:
            request = request.model_copy(update={"mounts": mounts.mounts_of(record)})
        if workspace.is_file_first:
            self._require_file_first(record, request)
        elif workspace.state == "failed" and not workspace.has_disk:
            # The workspace never had a disk, so the request that failed can be corrected.
            if not record.mounts:
                # Anyone in the project may have set it up, so it does not gain the host's folders.
                record = mounts.reopened(record, request.mounts, found)
            record = self._with_machine(record, request, version, found)
        if request.computer_use:
            computer_use.require_available(record, self.catalog)
        shapes.require_same_image(request, record)
        record = mounts.reopened(record, request.mounts, found)
        if Size.of(record).changed(request.caps, self.host_mib) != Size.of(record):
            if not workspace.has_disk and not workspace.is_file_first:
                message = "The workspace is being made with other caps."
                raise KeyvmError(
                    "conflict", message, reason="operation_in_progress", hint="Resize it once it runs."
                )
            record = shapes.resized(record, request.caps, self.host_mib).applied_to(record)
        return _with_policies(record, request)


def _with_policies(record: WorkspaceRecord, request: OpenRequest) -> WorkspaceRecord:
    if request.retention:
        shapes.require_persistent(record, "retention")
        record = replace(record, retention_days=request.retention.delete_after_idle_days)
    return replace(
        record,
        egress=request.egress.model_dump() if request.egress else record.egress,
        labels=record.labels if request.labels is None else request.labels,
        computer_use=record.computer_use if request.computer_use is None else request.computer_use,
        idle_policy=request.idle_policy or record.idle_policy,
    )
