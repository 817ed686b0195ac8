"""Under microsandbox the guest calls the host, and calls again whenever the line drops."""

import asyncio
import socket

from keyvm.guest.port import Port
from keyvm.protocol import VSOCK_PORT

_FIRST_DELAY_SECONDS = 0.005
_LONGEST_DELAY_SECONDS = 0.2


async def keep_dialling(port: Port) -> None:
    delay = _FIRST_DELAY_SECONDS
    while True:
        with socket.socket(socket.AF_VSOCK, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as line:
            line.connect_ex((socket.VMADDR_CID_HOST, VSOCK_PORT))
            was_answered = await port.serve(line.fileno(), ends=True)
        delay = _FIRST_DELAY_SECONDS if was_answered else min(delay * 1.1, _LONGEST_DELAY_SECONDS)
        await asyncio.sleep(delay)
