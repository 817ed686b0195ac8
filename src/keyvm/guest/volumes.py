"""What processes do in a volume."""

import asyncio
import contextlib
import os
import signal

from keyvm.guest.mounts import paths_in_use
from keyvm.guest.process_table import open_for_writing
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, Request

_SAMPLE_SECONDS = 0.25


async def in_use(request: Request[methods.Volume], _: Stream) -> Message:
    root = os.path.realpath(request.fields["mount_path"]) + "/"
    return Message({"count": sum(f"{path}/".startswith(root) for path in paths_in_use())})


def _sizes_of_written(root: str) -> dict[tuple[int, str], int]:
    """Return the size of each file below the root that is open for writing, by pid and path."""
    return {(pid, path): status.st_size for pid, path, status in open_for_writing() if path.startswith(root)}


async def stop_writers(request: Request[methods.Volume], _: Stream) -> Message:
    """Kill the processes whose files grow. A full volume cannot refuse writes to files that are open."""
    root = os.path.join(os.path.realpath(request.fields["mount_path"]), "")
    before = _sizes_of_written(root)
    await asyncio.sleep(_SAMPLE_SECONDS if before else 0)
    growing = {file[0] for file, size in _sizes_of_written(root).items() if size > before.get(file, size)}
    for pid in growing:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return Message({"count": len(growing)})
