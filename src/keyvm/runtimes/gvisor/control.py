"""Calls over the sandbox's JSON control socket. Going through `runsc` would add 25 ms to each."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable, Sequence

from keyvm.runtimes.contract import MachineError

_MAX_ANSWER_BYTES = 16 << 20
_ANSWER_SECONDS = 600


async def call(
    address: str,
    method: str,
    argument: object = None,
    files: Sequence[int] = (),
    on_sent: Callable[[], object] = lambda: None,
) -> object:
    loop = asyncio.get_running_loop()
    received = b""
    answer = None
    request = json.dumps({"method": f"containerManager.{method}", "arg": argument}).encode()
    try:
        with socket.socket(socket.AF_UNIX) as control:
            control.setblocking(False)
            control.connect(address)
            socket.send_fds(control, [request], files)
            on_sent()
            async with asyncio.timeout(_ANSWER_SECONDS):
                while answer is None:
                    if len(received) > _MAX_ANSWER_BYTES or not (
                        more := await loop.sock_recv(control, 65536)
                    ):
                        raise ConnectionError("no answer")
                    received += more
                    if more.rstrip()[-1:] in (b"}", b""):
                        with contextlib.suppress(ValueError):
                            answer = json.loads(received)
        failure = None if answer["success"] else str(answer["err"])
    except (OSError, KeyError, TypeError) as error:
        failure = repr(error)
    if failure is not None:
        raise MachineError(f"gVisor failed in {method}: {failure[:2000]}")
    return answer and answer.get("result")
