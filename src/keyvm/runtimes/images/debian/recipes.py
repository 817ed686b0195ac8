"""Recipes whose result depends on what Debian offers that day, and the record that each keeps of it."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from keyvm.runtimes.images.bases import PACKAGE_VERSIONS, SUITE
from keyvm.runtimes.images.debian.index import Index
from keyvm.runtimes.images.debian.system import with_base_system
from keyvm.runtimes.images.store import Build, Recipe


@dataclass(frozen=True, kw_only=True)
class DebianRecipe(Recipe):
    packages: tuple[str, ...]
    is_system: bool

    def versions_in(self, index: Index) -> dict[str, str]:
        """Return the versions that a build from this index would have."""
        names = with_base_system(index, self.packages) if self.is_system else self.packages
        return {one.name: one.version for one in index.closure(names)}


def debian_recipe(
    name: str,
    packages: Sequence[str],
    make: Callable[[Build], Awaitable[dict[str, str]]],
    *other_inputs: object,
    is_system: bool = False,
) -> DebianRecipe:
    """Return a recipe. `make` returns the version of each package that it has used."""

    async def make_and_record(build: Build) -> None:
        (build.output / PACKAGE_VERSIONS).write_text(json.dumps(await make(build), indent=0, sort_keys=True))

    inputs = repr((SUITE, PACKAGE_VERSIONS, packages, *other_inputs))
    return DebianRecipe(name, inputs, make_and_record, packages=tuple(packages), is_system=is_system)


def versions_of(image: Path) -> dict[str, str]:
    return dict(json.loads((image / PACKAGE_VERSIONS).read_text()))
