"""The images of a Linux host, which its runtimes share."""

import shutil
from pathlib import Path

from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images.agent import agent_recipe, interpreter_recipe
from keyvm.runtimes.images.bases import (
    ARCHIVE,
    TEMPLATE_DEFAULTS,
    Base,
    Layers,
    Software,
    customizing_script,
    read_base,
    write_defaults,
)
from keyvm.runtimes.images.debian.recipes import debian_recipe
from keyvm.runtimes.images.debian.system import new_system
from keyvm.runtimes.images.layered import stack_recipe
from keyvm.runtimes.images.oci.importer import import_image
from keyvm.runtimes.images.store import Build, ImageStore, Recipe, Report
from keyvm.runtimes.images.tools import skopeo_recipe, tools_recipe

# Without either file, any image is accepted, as it is by Docker and by every distribution's default policy.
_TRUST_POLICIES = [Path("~/.config/containers/policy.json"), Path("/etc/containers/policy.json")]


class LinuxImages:
    def __init__(self, store: ImageStore) -> None:
        self._store = store

    async def tools(self, report: Report) -> Path:
        return await self._store.get(tools_recipe(), report)

    async def agent(self, report: Report) -> Path:
        interpreter = await self._store.get(interpreter_recipe(), report)
        return await self._store.get(agent_recipe(interpreter), report)

    def built_template(self, software: Software) -> Path | None:
        return self._store.find(self._template_recipe(software))

    async def template(self, software: Software, report: Report) -> Base:
        return read_base(await self._store.get(self._template_recipe(software, report), report))

    def _template_recipe(self, software: Software, report: Report = lambda _: None) -> Recipe:
        script = customizing_script()

        async def make(build: Build) -> dict[str, str]:
            async with new_system(build) as system:
                if software.below:
                    below = await self.template(software.below, report)
                    await system.start_from(below.folder / ARCHIVE, await self.tools(report))
                versions = await system.install(software.apt)
                if not software.below:
                    await system.run(script)
                for program in _uv_programs() if software.has_uv else ():
                    await system.add_program(program)
                await system.pack(ARCHIVE)
            write_defaults(build.output, TEMPLATE_DEFAULTS)
            return versions

        return debian_recipe(software.name, software.apt, make, software, script, is_system=True)

    async def _skopeo(self, report: Report) -> list[str]:
        """Return the command for skopeo. The host's own comes with the host's trust policy and mirrors."""
        if shutil.which("skopeo"):
            return ["skopeo"]
        tree = await self._store.get(skopeo_recipe(), report)
        libraries = tree / this_architecture().libraries
        command = [str(libraries / this_architecture().loader), "--library-path", str(libraries)]
        has_policy = any(path.expanduser().exists() for path in _TRUST_POLICIES)
        return [*command, str(tree / "usr/bin/skopeo"), *([] if has_policy else ["--insecure-policy"])]

    async def image(self, reference: str, report: Report) -> Base:
        return await import_image(
            self._store, await self.tools(report), await self._skopeo(report), reference, report
        )

    async def stack(self, base: Base, layers: Layers, report: Report) -> Base:
        return read_base(await self._store.get(stack_recipe(base, layers), report))


def _uv_programs() -> list[Path]:
    """Return the uv that was installed with keyvm, so that a build needs no index besides Debian's."""
    from uv import find_uv_bin

    return [Path(find_uv_bin()).with_name(name) for name in ("uv", "uvx")]
