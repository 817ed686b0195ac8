"""The images of a Linux host, which its runtimes share."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from keyvm.runtimes.images import debian
from keyvm.runtimes.images.agent import agent_recipe, interpreter_recipe
from keyvm.runtimes.images.bases import (
    ARCHIVE,
    SUITE,
    TEMPLATE_DEFAULTS,
    Base,
    Layers,
    Software,
    customizing_script,
    read_base,
    write_defaults,
)
from keyvm.runtimes.images.layered import stack_recipe
from keyvm.runtimes.images.oci.importer import import_image
from keyvm.runtimes.images.store import Build, ImageStore, Recipe, Report
from keyvm.runtimes.images.tools import tools_recipe


class LinuxImages:
    def __init__(self, store: ImageStore) -> None:
        self._store = store

    async def tools(self, report: Report) -> Path:
        return await self._store.get(tools_recipe(), report)

    async def agent(self, report: Report) -> Path:
        interpreter = await self._store.get(interpreter_recipe(), report)
        return await self._store.get(agent_recipe(interpreter), report)

    async def template(self, name: str, software: Software, report: Report) -> Base:
        return read_base(await self._store.get(debian_base_recipe(name, software), report))

    async def image(self, reference: str, report: Report) -> Base:
        return await import_image(self._store, await self.tools(report), reference, report)

    async def stack(self, base: Base, layers: Layers, report: Report) -> Base:
        return read_base(await self._store.get(stack_recipe(base, layers), report))


def _hooks_that_add_uv() -> Iterator[str]:
    """Copy the uv that was installed with keyvm, so that the build needs no index besides Debian's."""
    from uv import find_uv_bin

    for name in ("uv", "uvx"):
        target = f"/usr/local/bin/{name}"
        yield shlex.join(["upload", str(Path(find_uv_bin()).with_name(name)), target])
        yield f'chmod 755 "$1"{target}'


def debian_base_recipe(name: str, software: Software) -> Recipe:
    script = customizing_script()

    async def make(build: Build) -> None:
        hooks = [
            f'chroot "$1" sh -c {shlex.quote(script)}',
            *(_hooks_that_add_uv() if software.has_uv else ()),
        ]
        options = [f"--customize-hook={hook}" for hook in hooks]
        options += ["--dpkgopt=path-exclude=/usr/share/man/*", "--dpkgopt=path-exclude=/usr/share/locale/*"]
        archive = await debian.bootstrap(build, software.apt, "--variant=minbase", *options)
        archive.rename(build.output / ARCHIVE)
        write_defaults(build.output, TEMPLATE_DEFAULTS)

    return Recipe(name, repr((SUITE, software, script, ARCHIVE)), make)
