"""Unpacking packages' files, without running their scripts."""

import asyncio
import io
import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from keyvm.runtimes.images.debian.mirror import open_mirror
from keyvm.runtimes.images.store import Build

MANUALS = ("./usr/share/doc/", "./usr/share/man/", "./usr/share/locale/")
_NOT_PROGRAMS = ("./dev/", "./etc/", "./var/", *MANUALS)


def _data_of(package: Path) -> bytes:
    """Return a package's archive of files. A package is an `ar` file, whose headers have 60 bytes."""
    with package.open("rb") as file:
        file.seek(8)
        while True:
            header = file.read(60)
            size = int(header[48:58])
            if header.startswith(b"data.tar"):
                return file.read(size)
            file.seek(size + size % 2, os.SEEK_CUR)


def _unpack_one(package: Path, into: Path, without: tuple[str, ...]) -> None:
    def wanted() -> Iterator[tarfile.TarInfo]:
        for member in archive:
            if not f"{member.name}/".startswith(without):
                member.uid = os.getuid()
                member.gid = os.getgid()
                member.uname = member.gname = ""
                # No file becomes setuid. A folder's mode is exact, since dpkg would not correct it.
                member.mode &= 0o7777 if member.isdir() else 0o755
                yield member

    with tarfile.open(fileobj=io.BytesIO(_data_of(package))) as archive:
        # Debian has signed the package, and its absolute links are meant as they are.
        archive.extraction_filter = lambda member, _: member
        archive.extractall(into, wanted())


async def unpack_files(
    packages: Iterable[Path], into: Path, without: tuple[str, ...] = _NOT_PROGRAMS
) -> None:
    def unpack() -> None:
        into.mkdir(exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(lambda package: _unpack_one(package, into, without), packages))

    unpacking = asyncio.create_task(asyncio.to_thread(unpack))
    try:
        await asyncio.shield(unpacking)
    except asyncio.CancelledError:
        # The caller is about to delete the folder.
        await asyncio.wait([unpacking])
        raise


async def unpack_packages(build: Build, names: Sequence[str], into: Path) -> dict[str, str]:
    """Unpack these packages and all that they need. Return the version of each."""
    async with open_mirror(build.downloads, build.report) as mirror:
        index, _ = await mirror.read_index()
        files = await mirror.fetch(index.closure(names))
    build.report("unpacking packages")
    await unpack_files(files.values(), into)
    return {one.name: one.version for one in files}
