"""Preparing runsc, and finding out whether it can run on this host and this disk."""

import asyncio
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.gvisor import patches
from keyvm.runtimes.gvisor.command import OPTIONS
from keyvm.runtimes.gvisor.executable import UnexpectedCodeError
from keyvm.runtimes.gvisor.trees import Trees
from keyvm.runtimes.host.ids import Namespaces
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.host.programs import run_program
from keyvm.runtimes.images.store import Build, ImageStore, Recipe, Report

_PROBE_SECONDS = 30
_MISFIT = "misfit"


@dataclass(frozen=True)
class Runsc:
    # It is in the image store, so that a saved machine keeps the runsc that can restore it.
    path: Path
    # This is the date of its release, or empty if that is unknown.
    version: str
    # This says why the patches do not fit this build, and is empty if they do.
    misfit: str


@dataclass(frozen=True)
class Executable:
    """This patched copy runs in place of a runsc in the image store, and restores the original's images."""

    path: Path
    # If the patches do not fit, this says why, and the executable is the same as the original.
    misfit: str


async def _version(path: Path) -> str:
    lines: list[str] = []
    try:
        await run_program([str(path), "--version"], name="runsc", on_line=lines.append)
    except (KeyvmError, OSError):
        return ""
    return "".join(re.findall(r"version \D*(?:0\.0~)?(\d{8})", " ".join(lines))[:1])


async def patched_runsc(store: ImageStore, original: Path, report: Report = lambda _: None) -> Executable:
    def write(folder: Path) -> None:
        content = original.read_bytes()
        misfit = ""
        try:
            content = patches.patch(content)
        except UnexpectedCodeError as error:
            misfit = str(error)
        (folder / "runsc").write_bytes(content)
        (folder / "runsc").chmod(0o755)
        (folder / _MISFIT).write_text(misfit)

    async def make(build: Build) -> None:
        await asyncio.to_thread(write, build.output)

    inputs = repr((str(original.relative_to(store.folder)), patches.REVISION))
    folder = await store.get(Recipe("runsc", inputs, make), report)
    return Executable(folder / "runsc", (folder / _MISFIT).read_text())


async def _failure(runsc: Path, tools: Path, near: Path, namespaces: Namespaces) -> str | None:
    script = f"""mkdir /disk/upper /disk/work /guest
        mount -t overlay -o lowerdir=/usr,upperdir=/disk/upper,workdir=/disk/work,userxattr overlay /guest
        /runsc --root=/tmp --network=none --ignore-cgroups {" ".join(OPTIONS)} \\
            do --force-overlay=false /usr/bin/busybox true"""
    try:
        for left in near.glob("probe-*-*"):
            if not psutil.pid_exists(int(left.name.split("-")[1])):
                await Trees(near, namespaces).remove(left)
        with tempfile.TemporaryDirectory(prefix=f"probe-{os.getpid()}-", dir=near) as disk:
            jail = jail_command(
                tools, readable={"/runsc": runsc}, writable={"/disk": Path(disk)}, as_root=True
            )
            command = [*await namespaces.as_root(None), *jail, "--proc", "/proc", "--die-with-parent", "--"]
            async with asyncio.timeout(_PROBE_SECONDS):
                await run_program([*command, "busybox", "sh", "-ec", script], name="runsc")
    except TimeoutError:
        return f"it had not started after {_PROBE_SECONDS} s"
    except (KeyvmError, MachineError) as error:
        complaint = str(error).splitlines()[-1]
        return f"{near} cannot hold an overlay file system" if "overlay" in complaint else complaint
    return None


async def check_runsc(store: ImageStore, tools: Path, namespaces: Namespaces, report: Report) -> Runsc:
    """Return the runsc of the tools image after a trial run. Raises MachineError if that fails."""
    pinned = tools / "usr/bin/runsc"
    patched = await patched_runsc(store, pinned, report)
    if failure := await _failure(patched.path, tools, store.folder, namespaces):
        raise MachineError(f"gVisor does not run here: {failure}.")
    return Runsc(pinned, await _version(pinned), patched.misfit)
