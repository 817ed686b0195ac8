"""Installing a Debian system in a folder, in a jail with no network, and packing it as a base."""

import asyncio
import contextlib
import shlex
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from keyvm.runtimes.host import ids
from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.host.jail import isolation, jail_command
from keyvm.runtimes.host.programs import run_program
from keyvm.runtimes.host.requirements import require_host
from keyvm.runtimes.images.debian import bundle
from keyvm.runtimes.images.debian.index import Index
from keyvm.runtimes.images.debian.mirror import open_mirror
from keyvm.runtimes.images.debian.sources import Source
from keyvm.runtimes.images.debian.unpack import MANUALS, unpack_files
from keyvm.runtimes.images.store import Build

# The jail's own /dev covers these, so they leave no mount point in the system.
_BUNDLE = "/dev/bundle"
_OUTPUT = "/dev/output"
# dpkg syncs its database for each package. This library makes that do nothing, since we sync the result.
_NO_SYNC = "libeatmydata1"
_TAR = ["tar", "--numeric-owner", "--xattrs", "--xattrs-include=security.capability"]
_NO_MANUALS = "path-exclude=/usr/share/man/*\npath-exclude=/usr/share/locale/*\n"
_CLEAN = """rm -f /var/lib/dbus/machine-id /var/lib/dpkg/*-old /var/cache/debconf/*-old /var/log/dpkg.log
rm -rf /var/log/apt/* /tmp/* /run/*
[ ! -e /etc/machine-id ] || : >/etc/machine-id"""


def with_base_system(index: Index, names: Sequence[str]) -> list[str]:
    """Add what Debian's smallest installation has."""
    return [*index.essential, *index.required, "apt", *names]


class System:
    def __init__(self, build: Build, as_root: list[str]) -> None:
        self._build = build
        self._as_root = as_root
        self.root = build.scratch / "root"
        self._bundle = build.scratch / "bundle"

    async def run(
        self, script: str, on_line: Callable[[str], object] = lambda _: None, *, with_proc: bool = True
    ) -> None:
        jail = [*isolation(as_root=True), "--bind", str(self.root), "/", "--dev", "/dev"]
        jail += ["--proc", "/proc"] if with_proc else []
        jail += ["--ro-bind-try", str(self._bundle), _BUNDLE, "--bind", str(self._build.output), _OUTPUT]
        command = [*self._as_root, *jail, "--chdir", "/", "--die-with-parent", "--", "sh", "-ec"]
        prelude = "umask 022; export DEBIAN_FRONTEND=noninteractive HOME=/root"
        await run_program([*command, f"{prelude}\n{script}"], name="The installation", on_line=on_line)

    async def start_from(self, archive: Path, tools: Path) -> None:
        self._build.report("unpacking the layers below it")
        self.root.mkdir()
        jail = jail_command(
            tools, readable={"/archive": archive}, writable={"/tree": self.root}, as_root=True
        )
        tar = [
            *_TAR,
            "--extract",
            "--same-owner",
            "--same-permissions",
            "--file=/archive",
            "--directory=/tree",
        ]
        await run_program([*self._as_root, *jail, "--die-with-parent", "--", *tar], name="tar")

    async def install(self, names: Sequence[str]) -> dict[str, str]:
        """Install these packages and upgrade the others. Return the versions of all that they need."""
        build = self._build
        listing: list[str] = []
        if not (is_new := not self.root.exists()):
            await self.run(shlex.join(bundle.LIST_INSTALLED), listing.append)
        async with open_mirror(build.downloads, build.report) as mirror:
            index, sources = await mirror.read_index()
            wanted = with_base_system(index, names)
            no_sync = index.closure([_NO_SYNC])[0]
            lacking = bundle.lacking(index, wanted, bundle.parse_installed("\n".join(listing)))
            files = await mirror.fetch([no_sync, *lacking])
        await asyncio.to_thread(bundle.write_bundle, files, self._bundle)
        await unpack_files([files[no_sync]], self._bundle)
        script = [f"export LD_PRELOAD={_BUNDLE}/{this_architecture().libraries}/libeatmydata.so"]
        if is_new:
            build.report("installing the essential packages")
            first = index.closure([*index.essential, "apt"])
            await unpack_files([files[one] for one in first], self.root, without=MANUALS)
            self._configure(sources)
            script.append(
                f"dpkg --install --force-depends {' '.join(f'{_BUNDLE}/{one.name}.deb' for one in first)}"
            )
        script.append(f"sh {_BUNDLE}/{bundle.SCRIPT} dist-upgrade {shlex.join([*index.required, *names])}")
        await self.run(
            "\n".join(script), lambda line: (step := bundle.progress_in(line)) and build.report(step)
        )
        return {one.name: one.version for one in index.closure(wanted)}

    def _configure(self, sources: list[Source]) -> None:
        files = {
            "var/lib/dpkg/status": "",
            "etc/fstab": "",
            "etc/apt/sources.list": "".join(f"deb {one.url} {one.suite} main\n" for one in sources),
            "etc/dpkg/dpkg.cfg.d/no-manuals": _NO_MANUALS,
        }
        for name, content in files.items():
            (self.root / name).write_text(content)
            (self.root / name).chmod(0o644)

    async def add_program(self, program: Path) -> None:
        target = self.root / "usr/local/bin" / program.name
        await asyncio.to_thread(shutil.copyfile, program, target)
        target.chmod(0o755)

    async def pack(self, name: str) -> None:
        """Write the system to a tar file of this name, in the build's output."""
        self._build.report("packing")
        options = ["--create", "--format=posix", "--pax-option=delete=atime,delete=ctime,delete=mtime"]
        options += ["--one-file-system", "--sort=name", f"--file={_OUTPUT}/{name}", "."]
        await self.run(f"{_CLEAN}\n{shlex.join([*_TAR, *options])}", with_proc=False)


@contextlib.asynccontextmanager
async def new_system(build: Build) -> AsyncIterator[System]:
    await asyncio.to_thread(require_host)
    async with ids.as_owner_of_all_ids() as as_root:
        system = System(build, as_root)
        try:
            yield system
        finally:
            await ids.remove(system.root)
