"""Unpacking, copying and deleting guests' files, in a jail that has their ids."""

import asyncio
import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from filelock import AsyncFileLock

from keyvm.common.errors import KeyvmError
from keyvm.runtimes import abilities
from keyvm.runtimes.contract import WORTH_COPYING_EARLY_BYTES, Blueprint, MachineError
from keyvm.runtimes.gvisor import early_copy, shared_files
from keyvm.runtimes.gvisor.folder import GvisorFolder
from keyvm.runtimes.host.ids import Namespaces, Owner
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.host.programs import run_program
from keyvm.runtimes.host.usage import REPEATABLE_TAR
from keyvm.runtimes.images.bases import ARCHIVE
from keyvm.runtimes.images.progress import Report

_XATTRS = ["--xattrs", "--xattrs-include=user.*"]
_TAR = ["tar", "--numeric-owner", *_XATTRS, "--file=/archive", "--directory=/tree"]


def _raise_if_disk_is_full(error: KeyvmError) -> None:
    if "No space left" in error.message or "quota exceeded" in error.message:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error


class Trees:
    def __init__(self, images: Path, namespaces: Namespaces) -> None:
        self._images = images
        self._namespaces = namespaces
        self._bases = images / "unpacked"

    async def _run(
        self,
        blueprint: Blueprint,
        owner: Owner | None,
        *argv: str,
        readable: Mapping[str, Path] = {},
        writable: Mapping[str, Path] = {},
    ) -> None:
        jail = jail_command(
            self._images / blueprint.tools, readable=readable, writable=writable, as_root=True
        )
        command = [*await self._namespaces.as_root(owner), *jail, "--die-with-parent", "--", *argv]
        try:
            await run_program(command, name=argv[0])
        except KeyvmError as error:
            _raise_if_disk_is_full(error)
            if "Cannot change ownership" in error.message:
                raise abilities.missing("gvisor", "large_ids") from error
            # Only the host's root may make device files, and gVisor would not open them.
            if any("Cannot mknod" not in line for line in error.message.splitlines()[1:-1] or [""]):
                raise MachineError(error.message) from error

    async def base(self, blueprint: Blueprint, report: Report = lambda _: None) -> Path:
        """Return the unpacked base, which is the lower layer of every machine that is made from it."""
        tree = self._bases / blueprint.base
        if not tree.exists():
            report("Unpacking the template")
            self._bases.mkdir(exist_ok=True)
            async with AsyncFileLock(self._bases / f"{blueprint.base}.lock"):
                if not tree.exists():
                    await self._unpack_base(blueprint, tree)
        return tree

    async def _unpack_base(self, blueprint: Blueprint, tree: Path) -> None:
        draft = tree.with_suffix(".draft")
        await self.remove(draft)
        try:
            await self.unpack(blueprint, self._images / blueprint.base / ARCHIVE, draft)
            await self._run(blueprint, None, "sync", "--file-system", "/tree", readable={"/tree": draft})
            draft.rename(tree)
        finally:
            await self.remove(draft)

    def ctime_in_base(self, base: str, path: bytes) -> int | None:
        """Return None for a file in a folder that only the guest's root can enter."""
        with contextlib.suppress(OSError):
            return os.lstat(bytes(self._bases / base) + path).st_ctime_ns
        return None

    async def remove_bases(self, keep: set[str]) -> None:
        """Delete the unpacked bases that no workspace needs, since the user cannot delete them with `rm`."""
        for tree in self._bases.glob("*/"):
            if tree.name not in keep:
                async with AsyncFileLock(self._bases / f"{tree.stem}.lock"):
                    await self.remove(tree.rename(tree.with_suffix(".draft")))

    async def make_layer(self, blueprint: Blueprint, disk: Path) -> None:
        disk.mkdir()
        await self._run(blueprint, blueprint.owner, "mkdir", "-m755", "/disk/upper", writable={"/disk": disk})

    async def unpack(self, blueprint: Blueprint, archive: Path, tree: Path) -> None:
        tree.mkdir()
        argv = [*_TAR, "--extract", "--same-owner", "--same-permissions", "--anchored"]
        argv += ["--exclude=./dev/*", "--exclude=dev/*"]
        await self._run(
            blueprint, blueprint.owner, *argv, readable={"/archive": archive}, writable={"/tree": tree}
        )

    async def pack(self, blueprint: Blueprint, disk: Path, archive: Path) -> None:
        archive.touch()
        argv = [*_TAR, "--create", *REPEATABLE_TAR, "upper"]
        await self._run(
            blueprint, blueprint.owner, *argv, readable={"/tree": disk}, writable={"/archive": archive}
        )

    async def _run_script(self, script: ModuleType, name: str, *arguments: object) -> None:
        program = [sys.executable, "-I", "-S", str(script.__file__), *map(str, arguments)]
        try:
            await run_program([*await self._namespaces.as_root(None), *program], name=name)
        except KeyvmError as error:
            _raise_if_disk_is_full(error)
            raise

    async def begin_copy(self, source: GvisorFolder, target: GvisorFolder) -> None:
        """Copy what can be copied while the source's guest runs."""
        if source.counted_bytes() >= WORTH_COPYING_EARLY_BYTES:
            target.disk.mkdir()
            await self._run_script(early_copy, "Copying files", "copy", source.upper, target.upper)

    async def copy(self, blueprint: Blueprint, source: GvisorFolder, target: GvisorFolder) -> None:
        if target.disk.exists():
            await self._run_script(early_copy, "Checking copied files", "check", source.upper, target.upper)
        target.disk.mkdir(exist_ok=True)
        argv = ["cp", "--archive", "--no-clobber", "--reflink=auto", "/from/upper", "/to"]
        await self._run(
            blueprint, None, *argv, readable={"/from": source.disk}, writable={"/to": target.disk}
        )
        # Without the write guard's count, the copy's first write would wait until all its files are measured.
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(source.disk_usage, target.disk_usage)

    async def share(self, new: GvisorFolder, earlier: GvisorFolder) -> None:
        await self._run_script(shared_files, "Sharing files", new.upper, earlier.upper)

    async def sync(self, blueprint: Blueprint, disk: Path) -> None:
        """Flush the disk's files. A few are flushed one by one, since a whole disk can take seconds."""
        script = """if [ $(find /disk | head -n 200 | wc -l) = 200 ]; then sync -f /disk
            else find /disk -path /disk/work -prune -o \\
                '(' -type f -o -type d ')' -exec /usr/bin/sync {} +; fi"""
        await self._run(blueprint, None, "busybox", "sh", "-c", script, readable={"/disk": disk})

    async def remove(self, folder: Path) -> None:
        if await asyncio.to_thread(folder.exists):
            command = ["rm", "-rf", "--one-file-system", "--", str(folder)]
            await run_program([*await self._namespaces.as_root(None), *command], name="rm")
