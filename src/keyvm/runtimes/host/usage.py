"""Measuring and deleting folders that a guest writes to, whatever modes it has left there."""

import asyncio
import os
import sys
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.files import remove_tree

# Files that have not changed give the same bytes, so a cluster does not upload them again.
REPEATABLE_TAR = ["--format=posix", "--sort=name", "--sparse", "--pax-option=delete=atime,delete=ctime"]


def _with_full_access(folder: Path) -> list[str]:
    """In a user namespace, the owner of files is not held to their modes."""
    jail = ["bwrap", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL", "--die-with-parent"]
    return [*jail, "--ro-bind", "/", "/", "--bind", str(folder), str(folder), "--"]


async def measure_with(prefix: list[str], folder: Path) -> int:
    """Files that vanish meanwhile make du complain, but it still gives the sum."""
    process = await asyncio.create_subprocess_exec(
        *prefix,
        "du",
        "-sxB1",
        "--",
        folder,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    return int(((await process.communicate())[0].split() or [b"0"])[0])


def measure_plainly(path: Path, *, unshared: bool = False) -> int:
    """Of what only the daemon writes. With `unshared`, what deleting it would free."""
    total = 0
    for one in (path, *(Path(folder, name) for folder, _, names in os.walk(path) for name in names)):
        try:
            status = one.lstat()
        except FileNotFoundError:
            continue
        if not one.is_dir() and not (unshared and status.st_nlink > 1):
            total += status.st_size if sys.platform == "win32" else status.st_blocks * 512
    return total


async def measure(folder: Path) -> int:
    if sys.platform != "linux":
        return await asyncio.to_thread(measure_plainly, folder)
    return await measure_with(_with_full_access(folder), folder)


async def remove(folder: Path) -> None:
    if sys.platform != "linux":
        await asyncio.to_thread(remove_tree, folder)
    elif folder.exists():
        from keyvm.runtimes.host.jail import run_program

        command = ["rm", "-rf", "--one-file-system", "--", str(folder)]
        await run_program([*_with_full_access(folder.parent), *command], name="rm")


async def copy(folder: Path, target: Path) -> None:
    """While guests write to it. A file that vanishes meanwhile is left out."""
    from keyvm.runtimes.host.jail import run_program

    target.mkdir()
    command = [
        *_with_full_access(target),
        "env",
        "LC_ALL=C",
        "cp",
        "-aT",
        "--sparse=always",
        str(folder),
        str(target),
    ]
    complaints: list[str] = []
    try:
        await run_program(command, name="cp", on_line=complaints.append)
    except KeyvmError:
        if not complaints or any(not line.endswith("No such file or directory") for line in complaints):
            raise


async def pack(folder: Path, archive: Path) -> None:
    """While guests write to it. tar says with 1 that a file changed meanwhile."""
    from keyvm.runtimes.host.jail import run_program

    tar = ["tar", *REPEATABLE_TAR, "--create", f"--file={archive}", f"--directory={folder}", "."]
    command = [*_with_full_access(archive.parent), "sh", "-c", '"$@"; [ $? -le 1 ]', "-", *tar]
    await run_program(command, name="tar")


async def unpack(archive: Path, folder: Path) -> None:
    from keyvm.runtimes.host.jail import run_program

    folder.mkdir()
    tar = [
        "tar",
        "--extract",
        "--no-same-owner",
        "--same-permissions",
        f"--file={archive}",
        f"--directory={folder}",
    ]
    await run_program([*_with_full_access(folder), *tar], name="tar")


async def sync(folder: Path) -> None:
    from keyvm.runtimes.host.jail import run_program

    await run_program(["sync", "--file-system", str(folder.parent)], name="sync")
