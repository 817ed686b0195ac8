"""Every file on the root disk, in the order of its path's bytes."""

import asyncio
import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterator

from keyvm.guest import paths
from keyvm.guest.process_groups import read
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, RefusalError, Request, send

_BATCH = 1000
Entry = tuple[str, int, int, int, int, int, str | None, int]


def mount_points() -> set[bytes]:
    # gVisor escapes spaces here, but not in /proc/self/mounts.
    points = (line.split(b" ")[4] for line in read("/proc/self/mountinfo").split(b"\n") if line)
    paths = {re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point) for point in points}
    return paths - {b"/"}


def _walk(prefix: bytes, after: bytes, mounts: set[bytes]) -> Iterator[Entry]:
    """Yield entries in order. A name with a final slash is a folder's content, and sorts after `name.txt`."""
    pending = [b"/"]
    while pending:
        path = pending.pop()
        with contextlib.suppress(OSError):
            if path.endswith(b"/"):
                with os.scandir(path) as found:
                    inside = [(one.path, one.is_dir(follow_symlinks=False)) for one in found]
                names = [name for name, _ in inside if name > after and name.startswith(prefix)]
                for name, is_folder in inside:
                    content = name + b"/"
                    is_wanted = content.startswith(prefix) or prefix.startswith(content)
                    if is_folder and is_wanted and content >= after[: len(content)]:
                        names.append(content)
                pending += sorted((name for name in names if name.rstrip(b"/") not in mounts), reverse=True)
            else:
                status = os.lstat(path)
                target = os.readlink(path).hex() if stat.S_ISLNK(status.st_mode) else None
                owner = status.st_uid, status.st_gid
                modified = int(status.st_mtime)
                yield path.hex(), status.st_mode, *owner, status.st_size, modified, target, status.st_ctime_ns


async def walk(request: Request[methods.Walk], stream: Stream) -> Message:
    """Send the mount points that are left out, then entries in batches, and then an empty message."""
    mounts = mount_points()
    await send(stream, {"mounts": [mount.hex() for mount in mounts]})
    entries = _walk(os.fsencode(request.fields["prefix"]), bytes.fromhex(request.fields["after"]), mounts)
    while batch := await asyncio.to_thread(lambda: list(itertools.islice(entries, _BATCH))):
        await send(stream, {"entries": batch})
    return Message({})


async def hash_file(request: Request[methods.WalkedFile], _: Stream) -> Message:
    """Send the hash of a file's content, or none if the file has gone since the walk."""
    path = os.fsdecode(bytes.fromhex(request.fields["path"]))
    try:
        return Message({"sha256": await asyncio.to_thread(paths.revision_of, path)})
    except (OSError, RefusalError):
        return Message({})
