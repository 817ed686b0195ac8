"""A base with a guest's layers on it, as a new base. The layers are trusted no more than an image's."""

import json
import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from keyvm.errors import KeyvmError
from keyvm.images.bases import ARCHIVE, IMMUTABLE, STACKED, Base, Layers, write_defaults
from keyvm.images.oci.adapt import make_mount_points
from keyvm.images.oci.apart import run_apart, serve
from keyvm.images.oci.flatten import Flattener
from keyvm.images.oci.tree import Folder, split
from keyvm.images.shelf import Build, Recipe


def stack_recipe(base: Base, layers: Layers) -> Recipe:
    archives = [*([] if layers.is_whole else [base.folder / ARCHIVE]), *layers.archives]

    async def make(build: Build) -> None:
        given = json.dumps({"archives": list(map(str, archives)), "immutable": layers.immutable_paths})
        await run_apart(__name__, [given, str(build.output)], build.report)
        write_defaults(build.output, base.defaults)

    inputs = (
        base.folder.name,
        [one.name for one in layers.archives],
        layers.immutable_paths,
        layers.is_whole,
    )
    return Recipe(STACKED, repr(inputs), make, is_private=True)


def _unpack(files: Flattener, path: str, target: Path) -> None:
    """Only the tree's own folders are entered, so no link leads a write elsewhere."""
    if not isinstance(top := files.tree.find(split(path.encode())), Folder):
        raise KeyvmError(
            "validation_failed",
            f"The template has no folder {path}.",
            reason="immutable_path_missing",
            hint="Make it in the build, or correct `immutable`.",
            details={"path": path},
        )
    target.mkdir(parents=True)
    for name, node in files.tree.walk(top):
        inside = target / os.fsdecode(name)
        if isinstance(node, Folder):
            inside.mkdir()
        elif node.kind == tarfile.SYMTYPE:
            os.symlink(node.target, inside)
        elif node.kind == tarfile.REGTYPE:
            with inside.open("xb") as output:
                files.write_content(node, output)
            inside.chmod(node.attributes.mode & 0o777 | 0o400)
            os.utime(inside, (node.attributes.mtime, node.attributes.mtime))


def _stack(given_json: str, folder: str) -> dict[str, Any]:
    given, output = json.loads(given_json), Path(folder)
    os.umask(0o022)
    with tempfile.TemporaryFile(dir=output) as spool:
        files = Flattener(spool)
        for archive in given["archives"]:
            with open(archive, "rb") as layer:
                files.add_layer(layer)
        make_mount_points(files.tree)
        for number, path in enumerate(given["immutable"]):
            _unpack(files, path, output / IMMUTABLE / str(number))
        with (output / ARCHIVE).open("wb") as result:
            files.write(result)
    return {}


if __name__ == "__main__":
    serve(_stack)
