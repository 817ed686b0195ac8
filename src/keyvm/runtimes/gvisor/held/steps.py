"""What the daemon does about held files at a save and at a restore."""

import asyncio
import errno
import json
import os
import re
import sys
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import CannotRestoreError, CannotSaveError, HeldFile, Shares
from keyvm.runtimes.gvisor.folder import GvisorFolder

# The steps may not write compiled modules, and would otherwise compile their own each time.
from keyvm.runtimes.gvisor.held import redirect  # noqa: F401
from keyvm.runtimes.gvisor.held.holders import MAX_NAMED
from keyvm.runtimes.gvisor.held.records import read_records
from keyvm.runtimes.gvisor.paths import ROOT_IN_JAIL, on_host
from keyvm.runtimes.host.ids import Namespaces
from keyvm.runtimes.host.programs import run_program

# This matches the first fields of a dentry that has lost its name, with each byte in a chunk of its own as
# gVisor writes them. The search takes a fiftieth of the time that decoding the image does.
_DEAD_DENTRY = re.compile(rb"\x0d_\x04_\x00_\x01_(\x05|\x00_\x01)_\x0b".replace(b"_", rb"\x00\x00\x00\x01"))


def _has_dead_dentry(state: Path) -> bool:
    return bool(_DEAD_DENTRY.search(state.read_bytes()))


def _lost_dentries(records: Path, shares: list[str]) -> list[int]:
    """Return the dentries whose files the host has deleted. Raises CannotRestoreError if one has no copy."""
    found = read_records(records)
    lost = [record for record in found if record.path and record.is_lost(on_host(record.path, shares))]
    if uncopied := [record for record in lost if record.lacks_copy]:
        held = [HeldFile(*holder) for record in uncopied for holder in record.holders]
        raise CannotRestoreError("open_files_gone", held[:MAX_NAMED])
    return [record.dentry for record in lost]


class HeldFiles:
    def __init__(self, namespaces: Namespaces) -> None:
        self._namespaces = namespaces

    async def _run(self, files: GvisorFolder, pid: int | None, step: str, **arguments: object) -> None:
        """Run a step as the guest's root. Raises OSError for a full disk, and CannotSaveError otherwise."""
        if pid:
            # An earlier daemon may have made its namespace, and only from there are its descriptors in reach.
            as_root = ["nsenter", f"--user=/proc/{pid}/ns/user"]
        else:
            as_root = await self._namespaces.as_root(files.read_description()[0].owner)
        program = [sys.executable, "-B", "-P", "-m", "keyvm.runtimes.gvisor.held"]
        try:
            await run_program([*as_root, *program, step, json.dumps(arguments, default=str)], name=step)
        except KeyvmError as error:
            cause = error.message.splitlines()[-1]
            if f"[Errno {errno.ENOSPC}]" in cause or f"[Errno {errno.EDQUOT}]" in cause:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise CannotSaveError(f"A deleted file could not be kept. {cause}") from error

    async def save(self, files: GvisorFolder, target: GvisorFolder, jail_pid: int, kernel_pid: int) -> None:
        """Complete the new image in `target`, which was taken of the paused machine in `files`."""
        # Another build may write its image differently, and refuses by itself to save a deleted file.
        if files.unpatched_mark.exists():
            return
        blueprint, _ = files.read_description()
        if not blueprint.shares_folders and not await asyncio.to_thread(_has_dead_dentry, target.state):
            return
        # The outputs are made here so that they belong to the daemon's user.
        outputs = (target.changed_state, target.held_records)
        for path in outputs:
            path.touch(0o600)
        await self._run(
            files,
            jail_pid,
            "save",
            state=target.state,
            changed_state=target.changed_state,
            records=target.held_records,
            kernel_pid=kernel_pid,
            epoch=files.epoch(),
            most_bytes=blueprint.disk_gib << 30,
            fixed=json.loads(files.fixed_shares.read_text()) if files.fixed_shares.exists() else [],
        )
        for path in outputs:
            if not path.stat().st_size:
                path.unlink()

    async def state_to_restore(self, files: GvisorFolder, shares: Shares) -> Path:
        """Return the saved kernel that fits the host's folders now. Raises CannotRestoreError."""
        folders = [str(share.path) if share.is_present else "" for share in shares.folders]
        records = files.held_records
        lost = await asyncio.to_thread(_lost_dentries, records, folders) if records.exists() else []
        if not lost:
            return files.changed_state if files.changed_state.exists() else files.state
        files.repaired_state.touch(0o600)
        # A command line has no room for the thousands of files that a watcher can hold.
        files.lost_dentries.write_text(json.dumps(lost))
        try:
            await self._run(
                files,
                None,
                "repair",
                state=files.state,
                changed_state=files.repaired_state,
                records=files.held_records,
                root=files.upper,
                epoch=files.epoch(),
                lost=files.lost_dentries,
                shares=folders,
            )
        except CannotSaveError as error:
            raise CannotRestoreError("open_files_gone") from error
        return files.repaired_state

    async def release(self, files: GvisorFolder, jail_pid: int) -> None:
        """Unlink the stand-ins, so that their space is freed when the guest closes them."""
        await self._run(files, jail_pid, "release", root=f"/proc/{jail_pid}/root{ROOT_IN_JAIL}")
