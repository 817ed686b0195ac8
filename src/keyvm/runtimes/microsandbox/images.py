"""Bases and the agent's interpreter, made inside microsandbox, so that the host needs no Linux tool."""

import asyncio
import contextlib
import hashlib
import os
import shlex
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

from microsandbox import Image, ImageNotFoundError, MicrosandboxError, Network, PullPolicy, Sandbox, Volume

from keyvm.common.errors import KeyvmError
from keyvm.runtimes import abilities
from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images.archives import write_docker_archive
from keyvm.runtimes.images.bases import (
    SUITE,
    TEMPLATE_DEFAULTS,
    Base,
    Layers,
    Software,
    customizing_script,
    read_base,
    write_defaults,
)
from keyvm.runtimes.images.oci import errors, refusals
from keyvm.runtimes.images.oci.references import LocalImage, RegistryImage, parse_reference
from keyvm.runtimes.images.sources import PROGRAMS, agent_digest, copy_with_agent
from keyvm.runtimes.images.store import Build, ImageStore, Recipe, Report
from keyvm.runtimes.microsandbox import image_setup, sdk

_ARCHIVE = "image.tar"
_REFERENCE = "reference.v1.txt"
_IMAGE = "sandbox-image"
_IMAGE_VERSION = 2
_PACK_ROOT = """apt-get clean; rm -rf /var/lib/apt/lists/*
tar -C / --one-file-system --numeric-owner --exclude=./.msb --exclude=./out -cf /out/layer.tar . ||
    [ $? = 1 ]"""


def _install(packages: Sequence[str]) -> str:
    install = f"apt-get install -y -qq --no-install-recommends {shlex.join(packages)}"
    return f"export DEBIAN_FRONTEND=noninteractive; apt-get update -qq; {install}"


@contextlib.asynccontextmanager
async def _throwaway(reference: str, **options: Any) -> AsyncIterator[Sandbox]:
    name = f"keyvm-build-{uuid.uuid4().hex}"
    try:
        # The working folder is not the image's own, which the SDK would require to exist.
        image = Image.oci(reference, root_disk=16384)
        yield await Sandbox.create(name, image=image, memory=1024, workdir="/", **options)
    finally:
        await sdk.destroy(name)


async def _is_loaded(reference: str) -> bool:
    with contextlib.suppress(ImageNotFoundError):
        return bool(await Image.get(reference))
    return False


class SandboxImages:
    def __init__(self, store: ImageStore) -> None:
        self._store = store
        self._debian = os.environ.get("KEYVM_BASE_IMAGE") or f"debian:{SUITE}-slim"
        self._loading = asyncio.Lock()

    async def _load(self, archive: Path, identity: str, report: Report) -> str:
        reference = f"localhost/keyvm:{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
        async with self._loading:
            if not await _is_loaded(reference):
                report("Loading the image")
                await Image.load(str(archive), tag=reference)
        return reference

    async def _make_known(self, text: str, report: Report) -> tuple[str, dict[str, Any]]:
        """Return a reference that microsandbox accepts, and the options that go with it."""
        image = parse_reference(text)
        if isinstance(image, RegistryImage):
            report(f"Pulling {image}")
            return str(image), {"registry_insecure": image.is_on_loopback}
        return await self._load_local(image, report), {"pull_policy": PullPolicy.NEVER}

    async def _load_local(self, image: LocalImage, report: Report) -> str:
        stamped = image.path / "index.json" if image.transport == "oci" else image.path
        if image.name or not stamped.is_file():
            message = (
                f"{image} is not there, or names one image among several, which only qemu and gvisor can."
            )
            raise refusals.unusable("image_unreadable", message, "Save the image alone, and give its path.")
        identity = repr((stamped, stamped.stat().st_size, stamped.stat().st_mtime_ns))
        if image.transport != "oci":
            return await self._load(image.path, identity, report)
        self._store.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="layout.building-", dir=self._store.folder) as scratch:
            archive = await asyncio.to_thread(shutil.make_archive, f"{scratch}/layout", "tar", image.path)
            return await self._load(Path(archive), identity, report)

    async def _run_in_debian(self, script: str, build: Build, out: Path) -> None:
        with sdk.failures_explained():
            reference, options = await self._make_known(self._debian, build.report)
            build.report("installing packages")
            # The script is our own, so it gets the network access that apt on the host would have.
            options |= {"network": Network.allow_all(), "volumes": {"/out": Volume.bind(str(out))}}
            async with _throwaway(reference, **options) as sandbox:
                result = await sandbox.exec("sh", ["-ec", script])
        if not result.success:
            raise KeyvmError(
                "dependency_unavailable",
                f"Building in {self._debian} failed:\n{result.stderr_text[-2000:]}",
                reason="tool_failed",
                hint="Check the network, and that KEYVM_BASE_IMAGE, if it is set, names a Debian 13.",
            )

    async def agent(self, report: Report) -> Path:
        script = f"{_install(PROGRAMS)}\n{Path(__file__).with_name('interpreter.sh').read_text()}"
        inputs = repr((self._debian, this_architecture().debian, script))
        recipe = Recipe(
            "sandbox-interpreter", inputs, lambda build: self._run_in_debian(script, build, build.output)
        )
        interpreter = await self._store.get(recipe, report)

        async def add_sources(build: Build) -> None:
            await asyncio.to_thread(copy_with_agent, interpreter, build.output)

        return await self._store.get(
            Recipe("sandbox-agent", interpreter.name + agent_digest(), add_sources), report
        )

    def built_template(self, software: Software) -> Path | None:
        return self._store.find(self._template_recipe(software))

    async def template(self, software: Software, report: Report) -> Base:
        return read_base(await self._store.get(self._template_recipe(software), report))

    def _template_recipe(self, software: Software) -> Recipe:
        with_uv = ["pip install --no-cache-dir uv"] if software.has_uv else []
        script = "\n".join((_install(software.apt), customizing_script(), *with_uv, _PACK_ROOT))

        async def make(build: Build) -> None:
            out = build.scratch / "out"
            out.mkdir()
            await self._run_in_debian(script, build, out)
            await asyncio.to_thread(write_docker_archive, out / "layer.tar", build.output / _ARCHIVE)
            write_defaults(build.output, TEMPLATE_DEFAULTS)

        inputs = repr((self._debian, this_architecture().debian, script))
        return Recipe(f"sandbox-{software.name}", inputs, make)

    async def image(self, reference: str, report: Report) -> Base:
        try:
            known, options = await self._make_known(reference, report)
            if not await _is_loaded(known):
                # Making a sandbox is the SDK's only way to pull.
                async with _throwaway(known, network=Network.none(), **options):
                    pass
            details = await Image.inspect(known)
        except MicrosandboxError as error:
            if "registry error" in str(error):
                raise errors.explain(parse_reference(reference), str(error), is_pulling=False) from error
            hint = "Check that it is a whole image, for this processor."
            raise refusals.unusable(
                "image_unreadable", f"{reference} could not be read: {error}", hint
            ) from error

        async def make(build: Build) -> None:
            with sdk.failures_explained():
                async with _throwaway(known, network=Network.none(), pull_policy=PullPolicy.NEVER) as sandbox:
                    defaults = await image_setup.read_defaults(sandbox, known)
                write_defaults(build.output, defaults)
                if defaults["cwd"] == "/":
                    (build.output / _REFERENCE).write_text(known)
                else:
                    await image_setup.save_without_settings(known, build.scratch, build.output / _ARCHIVE)

        inputs = repr((known, details.handle.manifest_digest, _IMAGE_VERSION))
        return read_base(await self._store.get(Recipe(_IMAGE, inputs, make), report))

    async def finish_disk(self, sandbox: Sandbox, base: Path) -> None:
        if base.name.startswith(_IMAGE):
            await image_setup.finish_disk(sandbox, read_base(base).defaults)

    async def stack(self, base: Base, layers: Layers, report: Report) -> Base:
        raise abilities.missing("microsandbox", "layers")

    async def reference_of(self, base: Path, report: Report = lambda _: None) -> str:
        """Return microsandbox's name for a base, after loading its archive into microsandbox if need be."""
        if (base / _REFERENCE).exists():
            return (base / _REFERENCE).read_text()
        with sdk.failures_explained():
            return await self._load(base / _ARCHIVE, base.name, report)
