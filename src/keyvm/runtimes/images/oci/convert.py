"""From a pulled image to one tar file."""

import tempfile
from pathlib import Path
from typing import Any

from keyvm.runtimes.images.oci import documents, refusals
from keyvm.runtimes.images.oci.adapt import adapt
from keyvm.runtimes.images.oci.flatten import Flattener
from keyvm.runtimes.images.oci.layers import open_layer
from keyvm.runtimes.images.oci.worker import run_in_worker, say, serve
from keyvm.runtimes.images.store import Report


async def convert(tools: Path, pulled: Path, archive: Path, report: Report) -> dict[str, Any]:
    """Write the tar file, and return the defaults of commands. Each blob is deleted once it has been read."""
    return await run_in_worker(__name__, [str(tools), str(pulled), str(archive)], report)


def _convert(tools: Path, pulled: Path, archive: Path) -> dict[str, Any]:
    manifest = documents.parse(documents.Manifest, (pulled / "manifest.json").read_bytes())
    image = documents.parse(documents.Configuration, (pulled / manifest.config.file_name).read_bytes())
    blobs = [pulled / layer.file_name for layer in manifest.layers]
    if len(blobs) != len(image.rootfs.diff_ids):
        raise refusals.damaged("its manifest and its configuration list different layers")
    with tempfile.TemporaryFile(dir=archive.parent) as spool:
        files = Flattener(spool)
        for number, (blob, diff_id) in enumerate(zip(blobs, image.rootfs.diff_ids, strict=True), 1):
            say(step=f"unpacking layer {number} of {len(blobs)}")
            with open_layer(tools, blob, diff_id) as layer:
                files.add_layer(layer)
            if blob not in blobs[number:]:
                blob.unlink()
        defaults = adapt(files, image.config)
        say(step="merging the layers")
        with archive.open("wb") as output:
            files.write(output)
    return defaults


if __name__ == "__main__":
    serve(lambda *paths: _convert(*map(Path, paths)))
