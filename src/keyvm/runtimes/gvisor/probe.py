"""Choosing a runsc, and finding out whether it can run on this host and this disk."""

import asyncio
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from keyvm.errors import KeyvmError
from keyvm.host.jail import jail_command, run_program
from keyvm.images.shelf import Build, Recipe, Report, Shelf
from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.gvisor.command import OPTIONS
from keyvm.runtimes.gvisor.ids import Namespaces
from keyvm.runtimes.gvisor.trees import Trees

_PROBE_SECONDS = 30


@dataclass(frozen=True)
class Runsc:
    # On the shelf, so that a saved machine keeps the runsc that can restore it.
    path: Path
    # The date of its release, or empty.
    version: str


async def _version(path: Path) -> str:
    lines: list[str] = []
    try:
        await run_program([str(path), "--version"], name="runsc", on_line=lines.append)
    except (KeyvmError, OSError):
        return ""
    return "".join(re.findall(r"version \D*(?:0\.0~)?(\d{8})", " ".join(lines))[:1])


def _copy_recipe(path: Path) -> Recipe:
    async def make(build: Build) -> None:
        await asyncio.to_thread(shutil.copy, path, build.output / "runsc")

    return Recipe("runsc", repr((path, path.stat().st_size, path.stat().st_mtime_ns)), make)


async def _failure(runsc: Path, tools: Path, near: Path, namespaces: Namespaces) -> str | None:
    script = f"""mkdir /disk/upper /disk/work /guest
        mount -t overlay -o lowerdir=/usr,upperdir=/disk/upper,workdir=/disk/work,userxattr overlay /guest
        /runsc --root=/tmp --network=none --ignore-cgroups {" ".join(OPTIONS)} do /usr/bin/busybox true"""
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


async def choose_runsc(shelf: Shelf, tools: Path, namespaces: Namespaces, report: Report) -> Runsc:
    """The host's own, if it is newer than the pinned one and works. Raises MachineError."""
    pinned = tools / "usr/bin/runsc"
    candidates = [Runsc(pinned, await _version(pinned))]
    if (found := shutil.which("runsc")) and (version := await _version(Path(found))) > candidates[0].version:
        candidates.insert(0, Runsc(await shelf.get(_copy_recipe(Path(found)), report) / "runsc", version))
    for candidate in candidates:
        if not (failure := await _failure(candidate.path, tools, shelf.folder, namespaces)):
            return candidate
    raise MachineError(f"gVisor does not run here: {failure}.")
