"""Reading a picture at a size that a model takes. A process of its own decodes it, without any rights."""

import asyncio
import contextlib
import json
import os
import signal

from keyvm.guest import paths
from keyvm.guest.processes import Processes
from keyvm.guest.system import AGENT_ROOT, own_program
from keyvm.guest.users import User
from keyvm.protocol.messages import Message, RefusalError
from keyvm.protocol.paths import as_text

_NOBODY = User("nobody", 65534, 65534, (), "/")
_LIBRARIES = f"{AGENT_ROOT}/usr/lib/python3/dist-packages"


async def read_picture(processes: Processes, path: str, edge: int) -> Message:
    argv = [
        *own_program("agent"),
        "-I",
        "-S",
        "-W",
        "ignore",
        "-m",
        "keyvm.guest.picture",
        str(edge),
        _LIBRARIES,
    ]
    exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
    with (
        paths.open_regular(path) as source,
        open(os.memfd_create("picture"), "r+b", buffering=0) as result,
        open(os.devnull, "wb") as nothing,
    ):
        stdio = (source.fileno(), result.fileno(), nothing.fileno())
        pid = processes.spawn(argv, env={}, cwd="/", user=_NOBODY, stdio=stdio, on_exit=exited.set_result)
        try:
            await asyncio.shield(exited)
        finally:
            if not exited.done():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        result.seek(0)
        line, _, data = result.readall().partition(b"\n")
    fields = json.loads(line) if exited.result() == 0 else {"problem": "it could not be decoded"}
    if "problem" in fields:
        message = f"{as_text(path)} cannot be shown as a picture: {fields['problem'].rstrip('.')}."
        raise RefusalError(
            "validation_failed", "not_a_picture", message, "Convert it to a PNG with a command."
        )
    return Message(fields, data)
