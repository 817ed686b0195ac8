"""The little that keyvm reads of a local image without skopeo."""

import hashlib
import os
from pathlib import Path

from keyvm.runtimes.images.oci import errors, limits, refusals
from keyvm.runtimes.images.oci.references import LocalImage


def require_present(image: LocalImage) -> None:
    """Refuse a path that is neither a file nor a folder, since skopeo would wait for ever on a pipe."""
    if not (os.path.isfile(image.path) or os.path.isdir(image.path)):
        raise errors.not_found(image, "Check the path: the daemon's user must be able to read it.")


def read_manifest(layout: Path, digest: str) -> bytes:
    algorithm, _, name = digest.partition(":")
    path = layout / "blobs" / algorithm / name
    if os.path.isfile(path) and os.access(path, os.R_OK):
        if path.stat().st_size > limits.MAX_MANIFEST_BYTES:
            raise refusals.too_large(f"a manifest of more than {limits.MAX_MANIFEST_BYTES >> 20} MiB")
        content = path.read_bytes()
        if hashlib.new(algorithm, content).hexdigest() == name:
            return content
    raise refusals.damaged("its manifest is missing or does not match its digest")
