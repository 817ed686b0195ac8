"""A workspace's host folders: checking a request, and turning the record into what a machine is given."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from keyvm.common.errors import KeyvmError
from keyvm.common.faults import PATIENCE
from keyvm.models.mounts import RESERVED, Mount
from keyvm.protocol import methods
from keyvm.runtimes import abilities
from keyvm.runtimes.contract import NO_SHARES, Share, Shares
from keyvm.store.records import WorkspaceRecord
from keyvm.workspaces.config import attachments
from keyvm.workspaces.config.shapes import shares_folders

if TYPE_CHECKING:
    from keyvm.workspaces.controller import WorkspaceController

_CHANGEABLE = {"hide", "private"}
_STATE = "protection/v1"
LOOKUP_SECONDS = 15.0 * PATIENCE
# A host folder may be on a network file system that hangs. Lookups there have threads of their own, so that
# they hold up neither the event loop nor the threads that all workspaces share.
_LOOKUP_THREADS = ThreadPoolExecutor(256, "mounts")
# These folders have a lookup that is overdue. No other is started until it returns.
_hanging: set[tuple[str, ...]] = set()

T = TypeVar("T")
# This maps each path of a request that is a folder on the host to its real path.
FoundFolders = dict[str, str]


async def _look_up(folders: list[str], lookup: Callable[[], T]) -> T:
    """Run a function that looks at these host folders in a thread, or at once if there are none."""
    if not (key := tuple(folders)):
        return lookup()
    if key not in _hanging:
        job = asyncio.get_running_loop().run_in_executor(_LOOKUP_THREADS, lookup)
        await asyncio.wait([job], timeout=LOOKUP_SECONDS)
        if job.done():
            return job.result()
        _hanging.add(key)
        job.add_done_callback(lambda _: _hanging.discard(key))
    raise KeyvmError(
        "service_unavailable",
        f"The host's file system does not answer for {' or '.join(folders)}.",
        reason="mount_unresponsive",
        hint="Check the disk or the network share that holds it, and send the request again.",
        retryable=True,
    )


async def find_folders(mounts: list[Mount] | None) -> FoundFolders:
    """Look up the host paths that a request names, so that checking it needs no file system."""
    roots = [mount.host_path for mount in mounts or ()]
    inside = [os.path.join(mount.host_path, path) for mount in mounts or () for path in _must_exist(mount)]
    return await _look_up(
        roots, lambda: {path: os.path.realpath(path) for path in roots + inside if os.path.isdir(path)}
    )


def _must_exist(mount: Mount) -> list[str]:
    """Return the private paths that cannot be made, because the mount is read-only."""
    return mount.private if mount.read_only else []


def _invalid(message: str, hint: str, reason: str = "invalid_mount") -> KeyvmError:
    return KeyvmError("validation_failed", message, reason=reason, hint=hint, details={"field": "mounts"})


def _normal(guest_path: str) -> str:
    return "/" + posixpath.normpath(guest_path).lstrip("/")


def _relative(paths: list[str]) -> list[str]:
    return [posixpath.normpath(path) for path in paths]


def _check(mount: Mount, found: FoundFolders) -> None:
    guest = Path(_normal(mount.guest_path))
    if not mount.guest_path.startswith("/") or not os.path.isabs(mount.host_path):
        raise _invalid(f"{mount.host_path}:{mount.guest_path} has a relative path.", "Make both absolute.")
    if any(guest.is_relative_to(path) or Path(path).is_relative_to(guest) for path in RESERVED):
        raise _invalid(f"The workspace needs {guest} for itself.", "Mount it at a path such as /workspace.")
    if mount.host_path not in found:
        raise _invalid(
            f"The host has no folder {mount.host_path}.", "Create it, or correct the path.", "mount_not_found"
        )
    _check_inside(mount, found)


def _check_inside(mount: Mount, found: FoundFolders) -> None:
    for path in _relative(mount.hide + mount.private):
        if path.split("/")[0] in ("", ".", ".."):
            raise _invalid(f"{path} is not inside {mount.host_path}.", "Give a path relative to that folder.")
    for path in _must_exist(mount):
        if os.path.join(mount.host_path, path) not in found:
            raise _invalid(f"{path} cannot be made in a read-only mount.", "Create that folder on the host.")


def to_store(mounts: list[Mount], found: FoundFolders) -> list[dict[str, Any]]:
    """Check mounts for storing. Links are followed only now, so a guest cannot redirect one later."""
    for mount in mounts:
        _check(mount, found)
    if len({_normal(mount.guest_path) for mount in mounts}) < len(mounts):
        raise _invalid("Two folders have the same path in the workspace.", "Give each its own.")
    return [mount.model_dump() | {"real_path": found[mount.host_path]} for mount in mounts]


def mounts_of(record: WorkspaceRecord) -> list[Mount]:
    return [Mount(**{name: one[name] for name in Mount.model_fields if name in one}) for one in record.mounts]


def generation_of(record: WorkspaceRecord) -> int:
    """Return a number that rises with each change to the mounts which a machine's memory cannot follow."""
    return max((one.get("generation", 0) for one in record.mounts), default=0)


def need_boot(record: WorkspaceRecord) -> bool:
    return bool(record.applied) and record.applied.get("mounts", 0) != generation_of(record)


def replaced(record: WorkspaceRecord, wanted: list[Mount], found: FoundFolders) -> WorkspaceRecord:
    """Return the record with these mounts in place of its own. Those that it has keep their places."""
    present = [one.model_dump(exclude=_CHANGEABLE) for one in mounts_of(record)]
    # Links are followed when a mount is added and never again, since the guest may have replaced one.
    kept = {one["host_path"]: one["real_path"] for one in record.mounts}

    def place(mount: Mount) -> int:
        fixed = mount.model_dump(exclude=_CHANGEABLE)
        return present.index(fixed) if fixed in present else len(present)

    wanted = sorted(wanted, key=place)
    # A machine knows each folder by its place in the list, where the attachments follow the mounts.
    keeps_places = present and list(map(place, wanted[: len(present)])) == list(range(len(present)))
    moves_attachments = record.attachments and len(wanted) > len(present)
    generation = generation_of(record) + bool(moves_attachments or not keeps_places)
    stored = to_store(wanted, found | kept)
    return dataclasses.replace(
        record, mounts=[one | {"generation": generation} for one in stored] if generation else stored
    )


def reopened(record: WorkspaceRecord, wanted: list[Mount] | None, found: FoundFolders) -> WorkspaceRecord:
    """Return the record with the hidden and private paths of an open, whose mounts must otherwise agree."""
    present = mounts_of(record)
    if wanted is None or wanted == present:
        return record
    if [one.model_dump(exclude=_CHANGEABLE) for one in wanted] != [
        one.model_dump(exclude=_CHANGEABLE) for one in present
    ]:
        listed = ", ".join(f"{mount.host_path}:{mount.guest_path}" for mount in present) or "none"
        raise KeyvmError(
            "conflict",
            f"The workspace has other mounts, or other options for them than hide and private: {listed}.",
            reason="mount_mismatch",
            hint="Leave the mounts out, or set replace_mounts.",
        )
    for mount in wanted:
        _check_inside(mount, found)
        if mount.hide:
            abilities.require(record.runtime, "guarded_mounts")
    return dataclasses.replace(
        record,
        mounts=[stored | mount.model_dump() for stored, mount in zip(record.mounts, wanted, strict=True)],
    )


def _host_folders(record: WorkspaceRecord) -> list[Share]:
    return [
        Share(
            Path(path := one["real_path"]),
            one["read_only"],
            os.path.isdir(path) and os.path.realpath(path) == path,
            guest_path=_normal(one["guest_path"]),
            hide=tuple(_relative(one["hide"])),
            private=tuple(_relative(one["private"])),
            protect=one["protect"],
        )
        for one in record.mounts
    ]


def _real_paths(record: WorkspaceRecord) -> list[str]:
    return [one["real_path"] for one in record.mounts]


def _folders_of(record: WorkspaceRecord, home: Path) -> Shares:
    return Shares((*_host_folders(record), *attachments.shares(record, home)))


async def are_served(workspace: WorkspaceController) -> bool:
    """Tell whether the workspace's machine, if it runs, still serves the folders that it should.

    The same lookup keeps the notices about missing host folders up to date.
    """
    record = workspace.record
    if not (machine := workspace.machine) or not shares_folders(record):
        return True

    def compare() -> tuple[Shares, bool]:
        shares = _folders_of(record, workspace.home)
        return shares, machine.serves(shares)

    shares, is_served = await _look_up(_real_paths(record), compare)
    for share in shares.folders[: len(record.mounts)]:
        notice = f"The host folder {share.path} is gone. Its mount is empty and read-only until it is back."
        if share.is_present:
            workspace.notices.retract(notice)
        else:
            workspace.notices.add(notice)
    return is_served


def _remarks_file(workspace: WorkspaceController) -> Path:
    return workspace.folder / "remarks"


async def shares_of(workspace: WorkspaceController, private_to_host: list[Path]) -> Shares:
    """Return the folders that the workspace's machine should have now, with their rules."""
    if not shares_folders(record := workspace.record):
        return NO_SHARES

    def describe() -> Shares:
        shares = _folders_of(record, workspace.home)
        hidden = [*private_to_host, *(share.path / path for share in shares.folders for path in share.hide)]
        return dataclasses.replace(
            shares,
            # A rule for a link also covers what it points to.
            hidden=sorted({form for path in hidden for form in (str(path), os.path.realpath(path))}),
            state=workspace.home.resolve() / _STATE,
            remarks=_remarks_file(workspace).resolve(),
        )

    return await _look_up(_real_paths(record) or [str(workspace.home)], describe)


async def host_folders_of(record: WorkspaceRecord) -> Shares:
    """Return the mounts alone, which is all that `for_guest` needs."""
    return Shares(tuple(await _look_up(_real_paths(record), lambda: _host_folders(record))))


def take_notices(workspace: WorkspaceController) -> list[str]:
    """Return the workspace's notices, after the mount guard's reasons for what it has refused."""
    remarks = []
    if workspace.record.mounts:
        with contextlib.suppress(OSError):
            taken = _remarks_file(workspace).rename(workspace.folder / "remarks.taken")
            remarks = taken.read_text(errors="replace").splitlines()
            taken.unlink()
    return remarks + workspace.notices.take()


def for_guest(record: WorkspaceRecord, shares: Shares) -> list[methods.Mount]:
    mounts: list[methods.Mount] = [
        {
            "guest_path": share.guest_path,
            "private": list(share.private),
            "is_missing": not share.is_present,
            "is_protected": share.protect and not share.read_only,
        }
        for share in shares.folders[: len(record.mounts)]
    ]
    return mounts + attachments.for_guest(record)
