"""An OCI image as a workspace's base."""

import asyncio
import errno
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.host.requirements import require_host
from keyvm.runtimes.images.bases import ARCHIVE, Base, read_base, write_defaults
from keyvm.runtimes.images.oci import credentials, refusals
from keyvm.runtimes.images.oci.convert import convert
from keyvm.runtimes.images.oci.errors import RATE_LIMITED, UNREACHABLE
from keyvm.runtimes.images.oci.references import Reference, RegistryImage, parse_reference
from keyvm.runtimes.images.oci.skopeo import Resolved, Source
from keyvm.runtimes.images.store import Build, ImageStore, Recipe, Report

# Raise it when the same image would give different files or different defaults.
_FORMAT = 2


async def import_image(
    store: ImageStore, tools: Path, skopeo: list[str], reference: str, report: Report
) -> Base:
    """Return the image as a base. Pull it only if the store lacks what the reference means now."""
    try:
        folder = await _find_or_pull(store, tools, skopeo, parse_reference(reference), report)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise refusals.disk_full() from error
        raise
    return read_base(folder)


async def _find_or_pull(
    store: ImageStore, tools: Path, skopeo: list[str], reference: Reference, report: Report
) -> Path:
    cannot_move = isinstance(reference, RegistryImage) and reference.digest
    if cannot_move and (known := await store.recall(str(reference))):
        return known
    await asyncio.to_thread(require_host)
    report(f"Looking up {reference}")
    async with credentials.auth_file(reference) as auth_file:
        source = Source(skopeo, reference, auth_file)
        try:
            resolved = await source.resolve()
        except KeyvmError as error:
            if error.reason in (UNREACHABLE, RATE_LIMITED) and (known := await store.recall(str(reference))):
                report(f"The registry does not serve it just now: using {reference} as it was last pulled")
                return known
            raise
        folder = await store.get(_recipe(tools, source, resolved), report)
    if isinstance(reference, RegistryImage):
        await store.remember(str(reference), folder)
    return folder


def _recipe(tools: Path, source: Source, resolved: Resolved) -> Recipe:
    async def make(build: Build) -> None:
        # The image may be private, and the cache is not.
        build.output.chmod(0o700)
        pulled = build.scratch / "pulled"
        await source.pull(resolved, pulled, build.report)
        write_defaults(build.output, await convert(tools, pulled, build.output / ARCHIVE, build.report))

    return Recipe("image", repr((_FORMAT, resolved.digest, this_architecture().debian)), make)
