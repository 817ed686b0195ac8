"""The tools tree: the same QEMU, runsc and file system tools on every host."""

from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images.debian.recipes import debian_recipe
from keyvm.runtimes.images.debian.unpack import unpack_packages
from keyvm.runtimes.images.store import Recipe


def _unpacked(name: str, packages: list[str]) -> Recipe:
    return debian_recipe(name, packages, lambda build: unpack_packages(build, packages, build.output))


def tools_recipe() -> Recipe:
    packages = [this_architecture().qemu_package, "qemu-utils", "virtiofsd", "e2fsprogs", "zstd"]
    # mke2fs reads tar files with libarchive, which needs a UTF-8 locale for their names.
    packages += ["libarchive13t64", "libc-bin"]
    return _unpacked("tools", [*packages, "runsc", "busybox-static", "coreutils", "tar"])


def skopeo_recipe() -> Recipe:
    return _unpacked("skopeo", ["skopeo"])
