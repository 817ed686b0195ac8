"""What QEMU boots: Debian's kernel, an initramfs, and the agent on a disk."""

import asyncio
import lzma
import shutil
from pathlib import Path

from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.host.files import link_tree
from keyvm.runtimes.host.jail import run_jailed
from keyvm.runtimes.images.debian.recipes import debian_recipe
from keyvm.runtimes.images.debian.unpack import unpack_packages
from keyvm.runtimes.images.disks import make_file_system
from keyvm.runtimes.images.store import Build, Recipe

# The modules are loaded in this order, so each follows those that it needs.
_MODULES = [
    *("virtio_blk", "virtio_balloon", "virtio_mem", "tun"),
    *("libcrc32c", "nf_defrag_ipv4", "nf_defrag_ipv6", "nf_conntrack", "nf_nat"),
    *("x_tables", "ip_tables", "iptable_nat", "xt_REDIRECT"),
]
_ON_DEMAND = "modules"
_IN_GUEST = f"/run/keyvm/agent/{_ON_DEMAND}"
_MODPROBE = f'#!{_IN_GUEST}/busybox sh\nexec {_IN_GUEST}/busybox chroot {_IN_GUEST} /busybox modprobe "$@"\n'


def kernel_recipe(tools: Path) -> Recipe:
    packages = [f"linux-image-cloud-{this_architecture().debian}"]

    async def make(build: Build) -> dict[str, str]:
        kernel = build.scratch / "kernel"
        versions = await unpack_packages(build, packages, kernel)
        await _place_kernel(tools, next(kernel.glob("boot/vmlinuz-*")), build)
        await asyncio.to_thread(_unpack_modules, kernel, build.output)
        await _keep_other_modules(tools, kernel, build.output / _ON_DEMAND)
        return versions

    return debian_recipe("kernel", packages, make, _MODULES, _ON_DEMAND)


def _unpack_modules(kernel: Path, output: Path) -> None:
    for position, module in enumerate(_MODULES):
        packed = next(kernel.rglob(f"{module}.ko.xz"))
        (output / f"{position:02}-{module}.ko").write_bytes(lzma.decompress(packed.read_bytes()))


async def _keep_other_modules(tools: Path, kernel: Path, tree: Path) -> None:
    """Keep all modules with busybox, which loads one when the guest's kernel asks, as it does for Docker."""
    (modules,) = kernel.glob("usr/lib/modules/*")
    (tree / "lib/modules").mkdir(parents=True)
    modules.rename(tree / "lib/modules" / modules.name)
    await asyncio.to_thread(shutil.copy, tools / "usr/bin/busybox", tree)
    (tree / "modprobe").write_text(_MODPROBE)
    (tree / "modprobe").chmod(0o755)
    await run_jailed(tools, "busybox", "depmod", "-b", "/tree", modules.name, writable={"/tree": tree})


async def _place_kernel(tools: Path, compressed: Path, build: Build) -> None:
    if not this_architecture().unpack_kernel:
        await asyncio.to_thread(shutil.copy, compressed, build.output / "kernel")
        return
    # The bzImage header gives the payload's place; its last four bytes are a length, not zstd.
    image = await asyncio.to_thread(compressed.read_bytes)
    start = (image[0x1F1] + 1) * 512 + int.from_bytes(image[0x248:0x24C], "little")
    length = int.from_bytes(image[0x24C:0x250], "little")
    await asyncio.to_thread((build.scratch / "kernel.zst").write_bytes, image[start : start + length - 4])
    argv = ["zstd", "-dq", "/scratch/kernel.zst", "-o", "/scratch/output/kernel"]
    await run_jailed(tools, *argv, writable={"/scratch": build.scratch})


def boot_recipe(tools: Path, kernel: Path, agent: Path) -> Recipe:
    init = Path(__file__).with_name("init.sh")

    async def make(build: Build) -> None:
        await asyncio.to_thread(shutil.copy, kernel / "kernel", build.output)
        await _make_initramfs(tools, kernel, init, build)
        tree = build.scratch / "agent"
        await asyncio.to_thread(link_tree, agent, tree)
        await asyncio.to_thread(link_tree, kernel / _ON_DEMAND, tree / _ON_DEMAND)
        await make_file_system(tools, tree, build.output / "agent.ext4", 256 << 20, "-O", "^has_journal")

    return Recipe("boot", repr((kernel.name, agent.name, init.read_text())), make)


async def _make_initramfs(tools: Path, kernel: Path, init: Path, build: Build) -> None:
    root = build.scratch / "initramfs"
    root.mkdir()
    for path in (tools / "usr/bin/busybox", *kernel.glob("*.ko")):
        await asyncio.to_thread(shutil.copy, path, root)
    Path(shutil.copyfile(init, root / "init")).chmod(0o755)
    script = "cd /scratch/initramfs && busybox find . | busybox cpio -o -H newc -R 0:0 > ../output/initramfs"
    await run_jailed(tools, "busybox", "sh", "-c", script, writable={"/scratch": build.scratch})
