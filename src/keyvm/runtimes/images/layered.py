"""Making a new base from a base and a guest's layers, which are trusted no more than an image's."""

import contextlib
import json
import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.protocol.paths import PIPES_FILE
from keyvm.runtimes.images.bases import ARCHIVE, IMMUTABLE, STACKED, Base, Layers, write_defaults
from keyvm.runtimes.images.oci.adapt import make_mount_points, resolve_user
from keyvm.runtimes.images.oci.flatten import Flattener
from keyvm.runtimes.images.oci.tree import File, Folder, split
from keyvm.runtimes.images.oci.worker import run_in_worker, serve
from keyvm.runtimes.images.store import Build, Recipe

# Raise it when the same layers would give different files.
_FORMAT = 2
_MAX_ACCOUNTS_BYTES = 8 << 20


def stack_recipe(base: Base, layers: Layers) -> Recipe:
    archives = [*([] if layers.is_whole else [base.folder / ARCHIVE]), *layers.archives]

    async def make(build: Build) -> None:
        given = {"archives": list(map(str, archives)), "immutable": layers.immutable_paths}
        arguments = [json.dumps(given | {"user": layers.defaults.get("user")}), str(build.output)]
        user = await run_in_worker(__name__, arguments, build.report)
        write_defaults(build.output, base.defaults | dict(layers.defaults) | user)

    names = [one.name for one in layers.archives]
    inputs = (
        _FORMAT,
        base.folder.name,
        names,
        layers.immutable_paths,
        layers.is_whole,
        *layers.defaults.items(),
    )
    return Recipe(STACKED, repr(inputs), make, is_private=True, is_repeatable=True)


def _unpack(files: Flattener, path: str, target: Path) -> None:
    """Unpack one folder. Only the tree's own folders are entered, so no link leads a write elsewhere."""
    if not isinstance(top := files.tree.find(split(path.encode())), Folder):
        raise KeyvmError(
            "validation_failed",
            f"The template has no folder {path}.",
            reason="immutable_path_missing",
            hint="Make it in the build, or correct `immutable`.",
            details={"path": path},
        )
    target.mkdir(parents=True)
    first_names: dict[File, Path] = {}
    times = {target: top.attributes.mtime_ns}
    for name, node in files.tree.walk(top):
        inside = target / os.fsdecode(name)
        if isinstance(node, Folder):
            inside.mkdir()
        elif node.kind not in (tarfile.SYMTYPE, tarfile.REGTYPE):
            continue
        elif first_names.setdefault(node, inside) != inside:
            os.link(first_names[node], inside, follow_symlinks=False)
        elif node.kind == tarfile.SYMTYPE:
            os.symlink(node.target, inside)
        else:
            with inside.open("xb") as output:
                for offset, chunk in files.chunks_of(node):
                    output.seek(offset)
                    output.write(chunk)
                output.truncate(node.size)
            inside.chmod(node.attributes.mode & 0o777 | 0o400)
        times[inside] = node.attributes.mtime_ns
    for inside, mtime_ns in times.items():
        os.utime(inside, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def _list_pipes(files: Flattener) -> None:
    """List the named pipes, which the agent makes anew under gVisor. A search would slow every boot."""
    nodes = files.tree.walk()
    pipes = [path for path, node in nodes if isinstance(node, File) and node.kind == tarfile.FIFOTYPE]
    if pipes or files.read_file(PIPES_FILE.encode(), 1):
        files.add_file(PIPES_FILE.encode(), b"".join(b"/%s\0" % path for path in pipes))


def _stack(given_json: str, folder: str) -> dict[str, Any]:
    given = json.loads(given_json)
    output = Path(folder)
    os.umask(0o022)
    with tempfile.TemporaryFile(dir=output) as spool, contextlib.ExitStack() as opened:
        files = Flattener(spool, from_guests=True)
        for archive in given["archives"]:
            files.add_layer(opened.enter_context(open(archive, "rb")), in_place=True)
        make_mount_points(files.tree)
        _list_pipes(files)
        for number, path in enumerate(given["immutable"]):
            _unpack(files, path, output / IMMUTABLE / str(number))
        with (output / ARCHIVE).open("wb") as result:
            files.write(result)
        if not given["user"]:
            return {}
        accounts = (
            files.read_file(path, _MAX_ACCOUNTS_BYTES) or b"" for path in (b"/etc/passwd", b"/etc/group")
        )
        user, uid, gid = resolve_user(given["user"], *accounts)
    return {"user": user, "owner": [uid, gid]}


if __name__ == "__main__":
    serve(_stack)
