"""From a template's version to what a machine is made of."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from keyvm.resources.templates import builtin, services
from keyvm.resources.templates.catalog import Version
from keyvm.resources.templates.snapshots import Templates, WarmUp
from keyvm.runtimes import abilities
from keyvm.runtimes.contract import Blueprint, Runtime
from keyvm.runtimes.host.files import use
from keyvm.runtimes.images.bases import Base, read_base
from keyvm.runtimes.images.store import Report


def _as_far_as_built(runtime: Runtime, version: Version) -> Version:
    """Return the default template's first layers in its place, until the whole of it has been built."""
    is_default = not version.record and version.slug == builtin.ALIASES["default"]
    can_install_later = is_default and "layers" in abilities.PROFILES[runtime.name].abilities
    if can_install_later and not runtime.images.built_template(builtin.SOFTWARE[version.slug]):
        return Version(builtin.FIRST_LAYERS)
    return version


class Sources:
    def __init__(
        self, home: Path, images: Path, cache: Path, bring: Callable[[list[str]], Awaitable[None]]
    ) -> None:
        self._bring = bring
        self._home = home
        self.images = images
        self._cache = cache

    async def files(self, runtime: Runtime, version: Version, image: str | None, report: Report) -> Base:
        """Return the version's base, without its settings."""
        if not version.record:
            return await Templates(runtime, self._cache).base(version.slug, image, report)
        abilities.require(runtime.name, "layers")
        await self._bring([version.record.base])
        use(self.images / version.record.base)
        return read_base(self.images / version.record.base)

    async def base(
        self,
        runtime: Runtime,
        version: Version,
        image: str | None,
        report: Report,
        *,
        for_desktop: bool = True,
    ) -> Base:
        """Return the version's base. Only a machine `for_desktop` waits for the default's last layer."""
        if not for_desktop:
            version = _as_far_as_built(runtime, version)
        files = await self.files(runtime, version, image, report)
        return replace(files, defaults=files.defaults | {"env": files.defaults["env"] | version.settings.env})

    def is_current(self, runtime: Runtime, version: Version, base: str | None) -> bool:
        """Tell whether a new machine of this version would have this base. Only built-in ones change."""
        if version.record:
            return True
        built = runtime.images.built_template(builtin.SOFTWARE[_as_far_as_built(runtime, version).slug])
        return bool(built and built.name == base)

    async def snapshot(
        self, runtime: Runtime, version: Version, blueprint: Blueprint, report: Report, *, with_services: bool
    ) -> Path:
        """Return a snapshot of the version. An organization's are in the home, named after their base."""
        if not version.record:
            return await Templates(runtime, self._cache).snapshot(blueprint, report)
        warm_up = WarmUp(prefix=f"{version.record.base}_")
        if with_services and (captured := services.captured(version.settings)):
            defaults = (await self.base(runtime, version, None, report)).defaults
            digest = hashlib.sha256(repr((defaults, captured)).encode()).hexdigest()[:16]
            warm_up = WarmUp(defaults, captured, f"{warm_up.prefix}{digest}_")
        return await Templates(runtime, self._home).snapshot(blueprint, report, warm_up)
