"""Measuring, copying and deleting folders that a guest writes to, whatever modes it has left there."""

import asyncio
import os
import shutil
import sys
from pathlib import Path
from subprocess import DEVNULL, PIPE

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.files import remove_tree
from keyvm.runtimes.host.programs import bubblewrap, run_program

# Files that have not changed give the same bytes, so a cluster does not upload them again.
REPEATABLE_TAR = ["--format=posix", "--sort=name", "--sparse", "--pax-option=delete=atime,delete=ctime"]


def _with_full_access(folder: Path) -> list[str]:
    """Return a prefix that runs a command in a user namespace, where the modes of own files do not apply."""
    jail = [
        bubblewrap(),
        "--unshare-user",
        "--uid",
        "0",
        "--gid",
        "0",
        "--cap-add",
        "ALL",
        "--die-with-parent",
    ]
    return [*jail, "--ro-bind", "/", "/", "--bind", str(folder), str(folder), "--"]


async def measure_with(prefix: list[str], folder: Path) -> int:
    """Return a folder's size by `du`. It complains of files that vanish, but still gives the sum."""
    command = [*prefix, "du", "-sxB1", "--", str(folder)]
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=DEVNULL)
    return int(((await process.communicate())[0].split() or [b"0"])[0])


def _allocated(status: os.stat_result) -> int:
    return status.st_size if sys.platform == "win32" else status.st_blocks * 512


def allocated_bytes(path: Path) -> int:
    return _allocated(path.lstat())


def measure_plainly(path: Path, *, unshared: bool = False) -> int:
    """Measure files that only the daemon writes. With `unshared`, count what deleting them would free."""
    total = 0
    for one in (path, *(Path(folder, name) for folder, _, names in os.walk(path) for name in names)):
        try:
            status = one.lstat()
        except FileNotFoundError:
            continue
        if not one.is_dir() and not (unshared and status.st_nlink > 1):
            total += _allocated(status)
    return total


async def measure(folder: Path) -> int:
    if not shutil.which(bubblewrap()):
        return await asyncio.to_thread(measure_plainly, folder)
    return await measure_with(_with_full_access(folder), folder)


async def remove(folder: Path) -> None:
    if not shutil.which(bubblewrap()):
        await asyncio.to_thread(remove_tree, folder)
    elif folder.exists():
        command = ["rm", "-rf", "--one-file-system", "--", str(folder)]
        await run_program([*_with_full_access(folder.parent), *command], name="rm")


async def copy(folder: Path, target: Path) -> None:
    """Copy a folder while guests write to it. A file that vanishes meanwhile is left out."""
    target.mkdir()
    cp = ["env", "LC_ALL=C", "cp", "-aT", "--sparse=always", str(folder), str(target)]
    complaints: list[str] = []
    try:
        await run_program([*_with_full_access(target), *cp], name="cp", on_line=complaints.append)
    except KeyvmError:
        if not complaints or any(not line.endswith("No such file or directory") for line in complaints):
            raise


async def pack(folder: Path, archive: Path) -> None:
    """Archive a folder while guests write to it. tar's exit code 1 only says that a file has changed."""
    tar = ["tar", *REPEATABLE_TAR, "--create", f"--file={archive}", f"--directory={folder}", "."]
    command = [*_with_full_access(archive.parent), "sh", "-c", '"$@"; [ $? -le 1 ]', "-", *tar]
    await run_program(command, name="tar")


async def unpack(archive: Path, folder: Path) -> None:
    folder.mkdir()
    options = ["--no-same-owner", "--same-permissions"]
    tar = ["tar", "--extract", *options, f"--file={archive}", f"--directory={folder}"]
    await run_program([*_with_full_access(folder), *tar], name="tar")


async def sync(folder: Path) -> None:
    await run_program(["sync", "--file-system", str(folder.parent)], name="sync")
