"""What processes do in a volume."""

import asyncio
import contextlib
import os
import signal

from keyvm.guest.mounts import paths_in_use
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message

_SAMPLE_SECONDS = 0.25


async def in_use(request: Message, _: Stream) -> Message:
    root = os.path.realpath(request.fields["mount_path"]) + "/"
    return Message({"count": sum(f"{path}/".startswith(root) for path in paths_in_use())})


def sizes_of_written(root: str) -> dict[tuple[int, str], int]:
    """The size of each file below the root that a process has open for writing, by its pid and path."""
    sizes = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd") if pid != "1" else ():
                link = f"/proc/{pid}/fd/{number}"
                with contextlib.suppress(OSError):
                    if (path := os.readlink(link)).startswith(root) and _is_writable(pid, number):
                        sizes[int(pid), path] = os.stat(link).st_size
    return sizes


def _is_writable(pid: str, number: str) -> bool:
    with open(f"/proc/{pid}/fdinfo/{number}") as info:
        words = info.read().split()
    return bool(int(words[words.index("flags:") + 1], 8) & os.O_ACCMODE)


async def stop_writers(request: Message, _: Stream) -> Message:
    """A full volume refuses new files, but cannot refuse writes to those that are open."""
    root = os.path.join(os.path.realpath(request.fields["mount_path"]), "")
    before = sizes_of_written(root)
    await asyncio.sleep(_SAMPLE_SECONDS if before else 0)
    growing = {file[0] for file, size in sizes_of_written(root).items() if size > before.get(file, size)}
    for pid in growing:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return Message({"count": len(growing)})
