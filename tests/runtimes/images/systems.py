"""Layers that can run, from the unpacked Debian packages."""

from runtimes.images.building import file, folder, layer, symlink

from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images.bases import SUITE
from keyvm.runtimes.images.debian.unpack import unpack_packages
from keyvm.runtimes.images.store import Recipe

_PACKAGES = ["docker-registry", "bash", "bash-static", "busybox-static", "musl"]
# Unpacked and not installed, so no root is needed and no service starts.
UNPACKED_PACKAGES = Recipe(
    "test-packages", repr((SUITE, _PACKAGES)), lambda build: unpack_packages(build, _PACKAGES, build.output)
)


def _copy(debian, source, name=None):
    return file(name or source, (debian / source).read_bytes(), 0o755)


def bash_and_glibc(debian):
    """Nothing else: not even /etc."""
    libraries, loader = this_architecture().libraries, this_architecture().loader
    return layer(
        _copy(debian, "usr/bin/bash"),
        *(_copy(debian, f"{libraries}/{name}") for name in (loader, "libc.so.6", "libtinfo.so.6")),
        *(symlink(f"{place}/{loader}", f"/{libraries}/{loader}") for place in ("lib", "lib64")),
    )


def like_alpine(debian):
    """musl is its only shared library. Debian has no bash for musl, so bash and busybox are static."""
    (musl,) = debian.glob("usr/lib/*-linux-musl/libc.so")
    profile = b"export PATH=/usr/bin:/bin\nfor script in /etc/profile.d/*.sh; do . $script; done\n"
    return layer(
        _copy(debian, musl, "lib/ld-musl.so.1"),
        _copy(debian, "usr/bin/bash-static", "bin/bash"),
        _copy(debian, "usr/bin/busybox", "bin/busybox"),
        *(symlink(f"bin/{name}", "busybox") for name in ("id", "stat", "cat")),
        file("etc/profile", profile),
        file("etc/passwd", b"root:x:0:0::/root:/bin/bash\napp:x:1234:100::/home/app:/bin/bash\n"),
        file("etc/group", b"users:x:100:\nstaff:x:50:app\n"),
        folder("home/app", uid=1234, gid=100),
    )
