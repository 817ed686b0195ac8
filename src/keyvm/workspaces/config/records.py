"""New records of workspaces."""

from keyvm.resources.templates.catalog import Version
from keyvm.runtimes.images.bases import TEMPLATE_DEFAULTS
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.shapes import Size

_CONFIGURATION = (
    *("project_id", "template", "runtime", "image", "mounts", "egress", "defaults", "labels", "idle_policy"),
    *("cpus", "memory_mib", "memory_mib_held", "disk_gib", "lifetime", "retention_days"),
    *("mode", "template_version", "inputs", "secrets", "computer_use"),
)


def configured_like(model: WorkspaceRecord, key: str) -> WorkspaceRecord:
    configuration = {name: getattr(model, name) for name in _CONFIGURATION}
    return WorkspaceRecord(key=key, attachments=attachments.copied(model.attachments), **configuration)


def blank(project_id: str, key: str, runtime: str, version: Version, size: Size) -> WorkspaceRecord:
    record = WorkspaceRecord(
        project_id=project_id,
        key=key,
        template=version.slug,
        runtime=runtime,
        cpus=size.cpus,
        memory_mib=size.memory_mib,
        memory_mib_held=size.memory_mib_held,
        disk_gib=size.disk_gib,
        labels={},
        defaults=dict(TEMPLATE_DEFAULTS),
        lifetime=version.settings.defaults.lifetime or "persistent",
    )
    return version.applied_to(record)
