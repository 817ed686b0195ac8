"""Checking what a request asks a workspace to be."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.models.recipes import Settings
from keyvm.models.sizes import Caps, CapsRequest
from keyvm.models.workspaces import OpenRequest
from keyvm.runtimes import abilities
from keyvm.runtimes.contract import Shape
from keyvm.store.records import WorkspaceRecord

_HELD_MIB = 1024


def invalid(field: str, reason: str, message: str, hint: str) -> KeyvmError:
    return KeyvmError("validation_failed", message, reason=reason, hint=hint, details={"field": field})


def check_keys(*keys: str) -> None:
    if any(key.startswith("sf:") for key in keys):
        raise invalid(
            "key", "reserved_key_prefix", "Keys that begin with sf: are reserved.", "Choose another."
        )


def key_in_use(key: str) -> KeyvmError:
    hint = "Choose another key, or delete that workspace first."
    return KeyvmError("conflict", f"A workspace has the key {key!r} already.", reason="key_in_use", hint=hint)


def check_request(request: OpenRequest) -> None:
    # Without mounts, others could see the workspace, with what it has read of the host's folders.
    if request.replace_mounts and not request.mounts:
        raise invalid("mounts", "invalid_mount", "replace_mounts needs at least one mount.", "Add `mounts`.")
    if request.image and request.template:
        raise invalid("image", "image_and_template", "A workspace has one base.", "Leave out one of them.")


def require_persistent(record: WorkspaceRecord, field: str) -> None:
    if record.lifetime == "session":
        message = f"A session is deleted after its idle timeout, so it takes no {field}."
        raise invalid(field, f"{field}_requires_persistent", message, "Open a persistent workspace.")


@dataclass(frozen=True)
class Size:
    cpus: int = Shape.cpus
    memory_mib: int = Shape.memory_mib
    disk_gib: int = Shape.disk_gib
    memory_mib_held: int | None = None

    @classmethod
    def of(cls, record: WorkspaceRecord) -> "Size":
        return cls(record.cpus, record.memory_mib, record.disk_gib, record.memory_mib_held)

    @property
    def least_mib(self) -> int:
        return self.memory_mib_held or self.memory_mib

    @property
    def caps(self) -> Caps:
        return Caps(
            cpu_millis=self.cpus * 1000,
            memory_mib=self.memory_mib,
            disk_gib=self.disk_gib,
            allocation_mode="elastic" if self.memory_mib_held else "fixed",
            memory_mib_held=self.memory_mib_held,
        )

    def applied_to(self, record: WorkspaceRecord) -> WorkspaceRecord:
        return replace(record, **asdict(self))

    def changed(self, caps: CapsRequest | None, host_mib: int) -> "Size":
        caps = caps or CapsRequest()
        memory_mib = caps.memory_mib or self.memory_mib
        held = None
        if caps.memory_mib and memory_mib > host_mib:
            message = f"The host has {host_mib} MiB for workspaces."
            raise invalid("caps.memory_mib", "exceeds_host", message, "Ask for less.")
        if (caps.allocation_mode or self.caps.allocation_mode) == "elastic":
            held = caps.memory_mib_held or min(self.memory_mib_held or _HELD_MIB, memory_mib)
            if held > memory_mib:
                message = f"A workspace cannot hold more than its memory_mib, {memory_mib}."
                raise invalid("caps.memory_mib_held", "exceeds_memory_mib", message, "Ask for less.")
        elif caps.memory_mib_held:
            hint = "Set allocation_mode to elastic."
            raise invalid("caps.memory_mib_held", "requires_elastic", "Fixed memory is all held.", hint)
        elif self.memory_mib_held and not caps.memory_mib:
            memory_mib = Shape.memory_mib
        cpus = math.ceil(caps.cpu_millis / 1000) if caps.cpu_millis else self.cpus
        return Size(cpus, memory_mib, caps.disk_gib or self.disk_gib, held)


def resized(record: WorkspaceRecord, caps: CapsRequest | None, host_mib: int) -> Size:
    """Return the new size of a workspace that has a disk already, or refuse it."""
    size = Size.of(record).changed(caps, host_mib)
    if size.disk_gib < record.disk_gib:
        error = invalid(
            "caps.disk_gib", "shrink_not_supported", "A disk can only grow.", "Leave disk_gib out."
        )
        error.details["current_disk_gib"] = record.disk_gib
        raise error
    if record.runtime in abilities.PROFILES and size.disk_gib > record.disk_gib:
        abilities.require(record.runtime, "disk_growth")
    if record.runtime in abilities.PROFILES and size.memory_mib_held:
        abilities.require(record.runtime, "hotplug")
    return size


def shares_folders(record: WorkspaceRecord) -> bool:
    return bool(record.mounts or record.attachments)


def default_size(settings: Settings, host_mib: int) -> Size:
    return Size(memory_mib=min(Size.memory_mib, host_mib)).changed(settings.defaults.limits, host_mib)


def shape_of(record: WorkspaceRecord) -> Shape:
    """Return the shape with which the workspace boots."""
    return Shape(record.cpus, Size.of(record).least_mib, record.disk_gib, shares_folders(record))


def require_abilities(record: WorkspaceRecord, private_to_host: list[Path]) -> None:
    if record.memory_mib_held:
        abilities.require(record.runtime, "hotplug")
    if record.attachments:
        abilities.require(record.runtime, "volumes")
    for mount in record.mounts:
        path = Path(mount["real_path"])
        if set(",:;") & set(str(path).removeprefix(path.drive)):
            abilities.require(record.runtime, "any_folder_name")
        shows_ours = any(
            folder.is_relative_to(path) or path.is_relative_to(folder) for folder in private_to_host
        )
        if mount["hide"] or shows_ours or (mount["protect"] and not mount["read_only"]):
            abilities.require(record.runtime, "guarded_mounts")


def require_same_image(request: OpenRequest, record: WorkspaceRecord) -> None:
    if request.image and request.image != record.image:
        raise KeyvmError(
            "conflict",
            f"The workspace was made from {record.image or record.template}, not {request.image}.",
            reason="image_mismatch",
            hint="Leave the image out, or open a new key with it.",
        )
