"""Turning a root file system into what `docker save` would have written."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

from keyvm.runtimes.host.architecture import this_architecture


def write_docker_archive(layer: Path, target: Path) -> None:
    with layer.open("rb") as file:
        diff_id = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    with tarfile.open(target, "w") as archive:
        archive.add(layer, "layer.tar")
        add_documents(archive, [diff_id], ["layer.tar"])


def add_documents(archive: tarfile.TarFile, diff_ids: list[str], layer_names: list[str]) -> None:
    """Add the manifest and the configuration that make the archive's layers an image with no settings."""
    config = {"architecture": this_architecture().debian, "os": "linux", "config": {}}
    documents = {
        "config.json": config | {"rootfs": {"type": "layers", "diff_ids": diff_ids}},
        "manifest.json": [{"Config": "config.json", "RepoTags": [], "Layers": layer_names}],
    }
    for name, document in documents.items():
        content = json.dumps(document).encode()
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
