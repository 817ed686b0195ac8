"""A workspace's host folders: checking a request, and turning the record into what a machine is given."""

import dataclasses
import os
import posixpath
from pathlib import Path
from typing import Any

from keyvm.errors import KeyvmError
from keyvm.host.files import most_open_files
from keyvm.models.mounts import PROTECTED_FILES, PROTECTED_FOLDERS, Mount
from keyvm.protocol.messages import Fields
from keyvm.runtimes.contract import Share, Shares
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces import attachments
from keyvm.workspaces.workspace import Workspace

RESERVED = ("/dev", "/proc", "/sys", "/run/keyvm", "/var/lib/keyvm")


def _invalid(message: str, hint: str, reason: str = "invalid_mount") -> KeyvmError:
    return KeyvmError("validation_failed", message, reason=reason, hint=hint, details={"field": "mounts"})


def _guest_path(mount: Mount) -> str:
    return "/" + posixpath.normpath(mount.guest_path).lstrip("/")


def _relative(paths: list[str]) -> list[str]:
    return [posixpath.normpath(path) for path in paths]


def _check(mount: Mount) -> None:
    guest = Path(_guest_path(mount))
    if not mount.guest_path.startswith("/") or not os.path.isabs(mount.host_path):
        raise _invalid(f"{mount.host_path}:{mount.guest_path} has a relative path.", "Make both absolute.")
    if any(guest.is_relative_to(path) or Path(path).is_relative_to(guest) for path in RESERVED):
        raise _invalid(f"The workspace needs {guest} for itself.", "Mount it at a path such as /workspace.")
    if not os.path.isdir(mount.host_path):
        raise _invalid(
            f"The host has no folder {mount.host_path}.", "Create it, or correct the path.", "mount_not_found"
        )
    for path in _relative(mount.hide + mount.private):
        if path.split("/")[0] in ("", ".", ".."):
            raise _invalid(f"{path} is not inside {mount.host_path}.", "Give a path relative to that folder.")
    for path in mount.private if mount.read_only else ():
        if not os.path.isdir(os.path.join(mount.host_path, path)):
            raise _invalid(f"{path} cannot be made in a read-only mount.", "Create that folder on the host.")


def to_store(mounts: list[Mount]) -> list[dict[str, Any]]:
    """Links in a host path are followed once, now. A guest could otherwise point one elsewhere later."""
    for mount in mounts:
        _check(mount)
    if len(set(map(_guest_path, mounts))) < len(mounts):
        raise _invalid("Two folders have the same path in the workspace.", "Give each its own.")
    return [mount.model_dump() | {"real_path": os.path.realpath(mount.host_path)} for mount in mounts]


def mounts_of(record: WorkspaceRecord) -> list[Mount]:
    return [
        Mount(**{name: value for name, value in one.items() if name != "real_path"}) for one in record.mounts
    ]


def require_same_mounts(wanted: list[Mount] | None, record: WorkspaceRecord) -> None:
    if wanted is not None and wanted != (present := mounts_of(record)):
        listed = ", ".join(f"{mount.host_path}:{mount.guest_path}" for mount in present) or "none"
        raise KeyvmError(
            "conflict",
            f"The workspace has other mounts, or other options for them: {listed}.",
            reason="mount_mismatch",
            hint="Leave the mounts out, or open a new key with them.",
        )


def _host_folders(record: WorkspaceRecord) -> list[Share]:
    paths = [one["real_path"] for one in record.mounts]
    return [
        Share(Path(path), one["read_only"], os.path.isdir(path) and os.path.realpath(path) == path)
        for path, one in zip(paths, record.mounts, strict=True)
    ]


def folders_of(workspace: Workspace) -> Shares:
    """Enough to tell whether a running machine still serves the right folders."""
    return Shares((*_host_folders(workspace.record), *attachments.shares(workspace.record, workspace.home)))


def _with_targets(paths: list[Path]) -> list[str]:
    """A rule for a link also covers what it points to."""
    return sorted({form for path in paths for form in (str(path), os.path.realpath(path))})


def shares_of(workspace: Workspace, private_to_host: list[Path]) -> Shares:
    shares = folders_of(workspace)
    hidden, protected, git_roots = list(private_to_host), [], []
    for share, mount in zip(shares.folders, mounts_of(workspace.record), strict=False):
        hidden += [share.path / path for path in _relative(mount.hide)]
        if mount.protect:
            protected += [share.path / path for path in (*PROTECTED_FOLDERS, *PROTECTED_FILES)]
            protected += [hook for hook in share.path.glob(".git/hooks/*") if hook.is_symlink()]
            git_roots.append(str(share.path))
    return dataclasses.replace(
        shares,
        hidden=_with_targets(hidden),
        protected=_with_targets(protected),
        git_roots=git_roots,
    )


def guest_settings(record: WorkspaceRecord) -> Fields:
    mounts = [
        {
            "guest_path": _guest_path(one),
            "private": _relative(one.private),
            "is_missing": not share.is_present,
        }
        for one, share in zip(mounts_of(record), _host_folders(record), strict=True)
    ]
    return {"mounts": mounts + attachments.for_guest(record), "host_open_files": most_open_files()[1]}


def report_missing(workspace: Workspace) -> None:
    for share in _host_folders(workspace.record):
        notice = f"The host folder {share.path} is gone. Its mount is empty and read-only until it is back."
        if share.is_present:
            workspace.retract(notice)
        else:
            workspace.notify(notice)
