"""The folder that each workspace and each volume has in the bucket. Calls block."""

import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.server.cluster.database.tables import Placement
from keyvm.server.cluster.storage import chunks
from keyvm.server.cluster.storage.bucket import Bucket
from keyvm.server.cluster.storage.chunks import Manifest

VOLUME_TREE = "volume"
VOLUME_ARCHIVE = "files.tar"


def _folder_of(placement: Placement) -> str:
    return f"{placement.kind}s/{placement.id}"


def last_manifest(bucket: Bucket, placement: Placement) -> Manifest:
    """Return the last manifest, or an empty one if it is damaged, as the owner has all the files."""
    try:
        return chunks.read_manifest(bucket, placement.manifest)
    except KeyvmError as error:
        if error.reason != "object_damaged":
            raise
        return Manifest()


def upload_folders(
    bucket: Bucket,
    placement: Placement,
    folders: Mapping[str, Path],
    earlier: Manifest,
    kept: Iterable[str] = (),
    **notes: Any,
) -> tuple[dict[str, Any], Manifest]:
    """Upload the folders, and return the placement's changes and the manifest.

    The upload counts only once those changes are stored, which a former owner cannot do.
    """
    stem = f"{_folder_of(placement)}/{placement.epoch}"
    manifest = chunks.upload(bucket, stem, folders, earlier, kept)
    manifest.notes |= notes
    chunks.write_manifest(bucket, key := f"{stem}-{uuid.uuid4().hex}.manifest", manifest)
    return {"manifest": key, "stored_bytes": sum(manifest.packs.values())}, manifest


def delete_unused(bucket: Bucket, placement: Placement, manifest: Manifest) -> None:
    """Delete the objects that the manifest does not need, except those of a later owner."""
    unused = set(bucket.keys(_folder_of(placement))) - {placement.manifest, *manifest.packs}
    bucket.delete([key for key in unused if int(key.rpartition("/")[2].partition("-")[0]) <= placement.epoch])


def erase(bucket: Bucket, placement: Placement) -> None:
    bucket.delete(bucket.keys(_folder_of(placement)))
