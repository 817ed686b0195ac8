"""An OCI image as a workspace's base."""

import asyncio
import errno
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host.requirements import require_host
from keyvm.runtimes.images.bases import Base, read_base
from keyvm.runtimes.images.oci import credentials, refusals
from keyvm.runtimes.images.oci.errors import UNREACHABLE
from keyvm.runtimes.images.oci.recipe import image_recipe
from keyvm.runtimes.images.oci.references import Reference, RegistryImage, parse_reference
from keyvm.runtimes.images.oci.skopeo import Source
from keyvm.runtimes.images.store import ImageStore, Report


async def import_image(store: ImageStore, tools: Path, reference: str, report: Report) -> Base:
    """Pulls only if the shelf lacks the image that the reference means now."""
    try:
        folder = await _find_or_pull(store, tools, parse_reference(reference), report)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise refusals.disk_full() from error
        raise
    return read_base(folder)


async def _find_or_pull(store: ImageStore, tools: Path, reference: Reference, report: Report) -> Path:
    cannot_move = isinstance(reference, RegistryImage) and reference.digest
    if cannot_move and (known := await store.recall(str(reference))):
        return known
    await asyncio.to_thread(require_host)
    report(f"Looking up {reference}")
    async with credentials.auth_file(reference) as auth_file:
        source = Source(reference, auth_file)
        try:
            resolved = await source.resolve()
        except KeyvmError as error:
            if error.reason == UNREACHABLE and (known := await store.recall(str(reference))):
                report(f"The registry cannot be reached: using {reference} as it was last pulled")
                return known
            raise
        folder = await store.get(image_recipe(tools, source, resolved), report)
    if isinstance(reference, RegistryImage):
        await store.remember(str(reference), folder)
    return folder
