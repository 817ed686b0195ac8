"""Everything that differs between processor architectures."""

import functools
import hashlib
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from keyvm.common.errors import KeyvmError


@dataclass(frozen=True)
class Architecture:
    debian: str
    libraries: str
    loader: str
    qemu_package: str
    qemu: str
    qemu_machine: str
    qemu_devices: tuple[str, ...]
    emulated_cpu: str
    console: str
    emulated_kernel_arguments: str
    cpu_features_field: str
    # With this, QEMU boots the ELF inside the compressed kernel, which skips its slow self-extraction.
    unpack_kernel: bool
    # The mount guard makes or judges these system calls.
    system_calls: dict[str, int]
    # The write guard of a gVisor machine judges these as well.
    disk_calls: dict[str, int]


ARCHITECTURES = {
    "x86_64": Architecture(
        debian="amd64",
        libraries="usr/lib/x86_64-linux-gnu",
        loader="ld-linux-x86-64.so.2",
        qemu_package="qemu-system-x86",
        qemu="qemu-system-x86_64",
        qemu_machine="q35,sata=off,smbus=off,i8042=off,smm=off,vmport=off",
        qemu_devices=("vmgenid",),
        emulated_cpu="max,la57=off",
        console="ttyS0",
        emulated_kernel_arguments="tsc=reliable no_timer_check tsc_early_khz={tsc_khz}",
        cpu_features_field="flags",
        unpack_kernel=True,
        system_calls={
            "seccomp": 317, "syncfs": 306, "openat": 257, "openat2": 437, "mkdirat": 258, "mknodat": 259,
            "unlinkat": 263, "renameat": 264, "renameat2": 316, "linkat": 265, "symlinkat": 266, "fchmod": 91,
            "fchmodat": 268, "setgroups": 116, "fchownat": 260, "pwrite64": 18, "pwritev": 296,
            "pwritev2": 328, "ftruncate": 77, "copy_file_range": 326, "utimensat": 280,
        },
        disk_calls={
            "fallocate": 285, "fstatfs": 138, "statx": 332, "pread64": 17, "preadv2": 327, "mmap": 9,
            "madvise": 28,
        },
    ),
    "aarch64": Architecture(
        debian="arm64",
        libraries="usr/lib/aarch64-linux-gnu",
        loader="ld-linux-aarch64.so.1",
        qemu_package="qemu-system-arm",
        qemu="qemu-system-aarch64",
        qemu_machine="virt,gic-version=max",
        qemu_devices=(),
        emulated_cpu="neoverse-n1",
        console="ttyAMA0",
        emulated_kernel_arguments="",
        cpu_features_field="Features",
        unpack_kernel=False,
        system_calls={
            "seccomp": 277, "syncfs": 267, "openat": 56, "openat2": 437, "mkdirat": 34, "mknodat": 33,
            "unlinkat": 35, "renameat": 38, "renameat2": 276, "linkat": 37, "symlinkat": 36, "fchmod": 52,
            "fchmodat": 53, "setgroups": 159, "fchownat": 54, "pwrite64": 68, "pwritev": 70, "pwritev2": 287,
            "ftruncate": 46, "copy_file_range": 285, "utimensat": 88,
        },
        disk_calls={
            "fallocate": 47, "fstatfs": 44, "statx": 291, "pread64": 67, "preadv2": 286, "mmap": 222,
            "madvise": 233,
        },
    ),
}  # fmt: skip
# Windows and macOS use these names.
_OTHER_NAMES = {"amd64": "x86_64", "arm64": "aarch64"}


def this_architecture() -> Architecture:
    if found := ARCHITECTURES.get(_OTHER_NAMES.get(platform.machine().lower(), platform.machine())):
        return found
    raise KeyvmError(
        "dependency_unavailable",
        f"keyvm does not run on {platform.machine()}.",
        reason="unsupported_architecture",
        hint=f"Use one of: {', '.join(ARCHITECTURES)}.",
    )


@functools.cache
def cpu_info(field: str) -> str:
    found = re.search(rf"^{field}\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def cpu_features() -> str:
    """Return a hash of the processor's features. A saved program has seen them, and may use any."""
    return hashlib.sha256(cpu_info(this_architecture().cpu_features_field).encode()).hexdigest()
