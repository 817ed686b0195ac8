"""ext4 images, made without root."""

import asyncio
import collections
import errno
import os
import re
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.jail import run_jailed
from keyvm.runtimes.images import inodes
from keyvm.runtimes.images.bases import ARCHIVE, STACKED
from keyvm.runtimes.images.oci.worker import run_in_worker
from keyvm.runtimes.images.store import Build, Recipe

ROOT_DISK = "root.ext4"
_FOUND_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|short write")


def root_disk_recipe(tools: Path, base: Path) -> Recipe:
    """Return the recipe of a disk that is a little larger than the base. The guest grows it to full size."""

    async def make(build: Build) -> None:
        build.output.chmod(base.stat().st_mode)
        archive = base / ARCHIVE
        # Each entry takes an inode and a whole block, however small it is.
        entries, incomplete = await asyncio.to_thread(_count_entries, archive)
        size = ((archive.stat().st_size * 3 // 2 + entries * 6144 >> 30) + 1) << 30
        options = ["-J", "size=64", "-N", str(max(size // 16384, entries * 5 // 4))]
        await make_file_system(tools, archive, build.output / ROOT_DISK, size, *options)
        if incomplete:
            paths = tools, archive, build.output / ROOT_DISK, build.scratch
            await run_in_worker(inodes.__name__, list(map(str, paths)), build.report)

    return Recipe("disk", base.name, make, is_private=base.name.startswith(STACKED))


def _count_entries(archive: Path) -> tuple[int, int]:
    """Count all entries, and those that mke2fs would leave incomplete."""
    counts = collections.Counter(map(inodes.needs_more, inodes.members_of(archive)))
    return counts.total(), counts[True]


async def make_file_system(tools: Path, source: Path, image: Path, size: int, *options: str) -> None:
    """Make an ext4 image of a folder or a tar file. A tar file's owners are kept."""
    with image.open("wb") as file:
        file.truncate(size)
    try:
        await run_jailed(
            tools,
            *("mke2fs", "-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"),
            *("-O", "64bit,flex_bg,huge_file,dir_nlink,extra_isize,metadata_csum"),
            *("-E", "root_owner=0:0,assume_storage_prezeroed=1", *options, "-d", "/source", "/image"),
            readable={"/source": source},
            writable={"/image": image},
        )
    except KeyvmError as error:
        if _FOUND_NO_ROOM.search(error.message):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise
