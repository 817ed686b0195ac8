"""The steps of an import, as a recipe for the shelf."""

from pathlib import Path

from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images.bases import ARCHIVE, write_defaults
from keyvm.runtimes.images.oci.convert import convert
from keyvm.runtimes.images.oci.skopeo import Resolved, Source
from keyvm.runtimes.images.store import Build, Recipe

# Raise it when the same image would give different files or different defaults.
_FORMAT = 2


def image_recipe(tools: Path, source: Source, resolved: Resolved) -> Recipe:
    async def make(build: Build) -> None:
        # The image may be private, and the cache is not.
        build.output.chmod(0o700)
        pulled = build.scratch / "pulled"
        await source.pull(resolved, pulled, build.report)
        write_defaults(build.output, await convert(tools, pulled, build.output / ARCHIVE, build.report))

    return Recipe("image", repr((_FORMAT, resolved.digest, this_architecture().debian)), make)
