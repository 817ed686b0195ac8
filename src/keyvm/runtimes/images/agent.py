"""The agent with its own interpreter, as a folder that every machine gets read-only."""

import asyncio
import shutil
from pathlib import Path

from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.host.jail import run_jailed
from keyvm.runtimes.images.bases import PACKAGE_VERSIONS
from keyvm.runtimes.images.debian.recipes import debian_recipe
from keyvm.runtimes.images.debian.unpack import unpack_packages
from keyvm.runtimes.images.sources import PROGRAMS, agent_digest, copy_with_agent, python_library
from keyvm.runtimes.images.store import Build, Recipe


def interpreter_recipe() -> Recipe:
    async def make(build: Build) -> dict[str, str]:
        versions = await unpack_packages(build, PROGRAMS, build.output)
        await asyncio.to_thread(shutil.rmtree, build.output / "usr/share")
        for library in (python_library(build.output), build.output / "usr/lib/python3/dist-packages/PIL"):
            await _compile(build.output, library)
        return versions

    return debian_recipe("interpreter", PROGRAMS, make)


def agent_recipe(interpreter: Path) -> Recipe:
    async def make(build: Build) -> None:
        tree = build.output
        await asyncio.to_thread(copy_with_agent, interpreter, tree)
        (tree / PACKAGE_VERSIONS).unlink()
        (tree / "lib").symlink_to(this_architecture().libraries)
        (tree / "loader").symlink_to(f"lib/{this_architecture().loader}")
        # Under this name, a user's `pkill -f python` does not match the agent.
        (tree / "usr/bin/agent").symlink_to("python3")
        await _compile(interpreter, python_library(tree), "keyvm")

    return Recipe("agent", repr((interpreter.name, agent_digest())), make)


async def _compile(interpreter: Path, library: Path, package: str = "") -> None:
    """Compile the modules. The guest cannot write there, so it would otherwise compile them at every boot."""
    arguments = ["-B", "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", f"/agent/{package}"]
    await run_jailed(interpreter, "python3", *arguments, writable={"/agent": library})
