"""Debian trees, through mmdebstrap and without root."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from keyvm.runtimes.host.programs import run_program
from keyvm.runtimes.host.requirements import DEBIAN_KEYRING, require_host
from keyvm.runtimes.images.bases import SUITE
from keyvm.runtimes.images.store import Build

_UNUSED = ["./dev", "./etc", "./var", "./usr/share/doc", "./usr/share/man", "./usr/share/locale"]


async def bootstrap(build: Build, packages: Sequence[str], *options: str) -> Path:
    """Build a Debian tree with these packages, and return it as a tar file."""
    await asyncio.to_thread(require_host)
    archive = build.scratch / "tree.tar"
    included = ",".join(packages)
    command = ["mmdebstrap", "--mode=unshare", f"--keyring={DEBIAN_KEYRING}", f"--include={included}"]
    command += ['--aptopt=Acquire::Retries "3"', *options, SUITE, str(archive)]
    if mirror := os.environ.get("KEYVM_DEBIAN_MIRROR"):
        command.append(mirror)
    # The packages' scripts run the tree's own Python.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    # mmdebstrap works as another user, who cannot enter a private TMPDIR, and /tmp is often a small tmpfs.
    env |= {"TMPDIR": "/var/tmp", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}

    def on_line(line: str) -> None:
        if line.startswith("I: ") and line.endswith("...") and "/" not in line:
            build.report(line[3:-3])

    await run_program(command, name="mmdebstrap", env=env, on_line=on_line)
    return archive


async def unpack_packages(build: Build, packages: Sequence[str], into: Path) -> None:
    """Unpack the files of the packages and their dependencies, without running their scripts."""
    archive = await bootstrap(build, packages, "--variant=extract")
    into.mkdir(exist_ok=True)
    excluded = [f"--exclude={path}" for path in _UNUSED]
    options = ["--no-same-owner", "--no-same-permissions", *excluded]
    await run_program(["tar", "-x", "-f", str(archive), "-C", str(into), *options], name="tar")
