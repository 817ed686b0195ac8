"""The tools tree: the same QEMU, runsc and file system tools on every host."""

from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images import debian
from keyvm.runtimes.images.bases import SUITE
from keyvm.runtimes.images.store import Build, Recipe


def tools_recipe() -> Recipe:
    packages = [this_architecture().qemu_package, "qemu-utils", "virtiofsd", "e2fsprogs", "zstd"]
    # mke2fs reads tar files with libarchive, which needs a UTF-8 locale for their names.
    packages += ["libarchive13t64", "libc-bin"]
    packages += ["runsc", "busybox-static", "coreutils", "tar"]

    async def make(build: Build) -> None:
        await debian.unpack_packages(build, packages, build.output)

    return Recipe("tools", repr((SUITE, packages)), make)
