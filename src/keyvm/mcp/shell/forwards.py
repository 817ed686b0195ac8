"""Gives each port on which the sandbox listens an address on the host's loopback."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Iterator

from keyvm.client import AsyncWorkspace, KeyvmError

MAX_PORTS = 16
# Development servers use these. On any other number, the sandbox could take the place of a service that
# programs on the host trust, such as a database or a debugger.
_USUAL = (
    *(range(start, start + 20) for start in (1313, 3000, 4000, 4173, 4200, 4321, 5000, 5173, 6006, 7860)),
    *(range(start, start + 20) for start in (8000, 8080, 8501, 8888)),
)
_ATTEMPTS = 5


def _listen(port: int) -> list[socket.socket]:
    """Listen on both addresses of `localhost`, so that the URL cannot lead to another program."""
    for address in ("127.0.0.1", "::1") if port else ():
        # Some systems let a socket take the loopback from one that listens on all addresses.
        with contextlib.suppress(OSError):
            socket.create_connection((address, port), timeout=1).close()
            return []
    with contextlib.ExitStack() as unless_both:
        try:
            first = unless_both.enter_context(socket.create_server(("127.0.0.1", port)))
            sockets = [first, *_listen_on_ipv6(first.getsockname()[1])]
        except OSError:
            return []
        unless_both.pop_all()
        return sockets


def _listen_on_ipv6(port: int) -> Iterator[socket.socket]:
    try:
        yield socket.create_server(("::1", port), family=socket.AF_INET6)
    except OSError as error:
        if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise


class Forwards:
    def __init__(self, workspace: AsyncWorkspace) -> None:
        self._workspace = workspace
        self._servers: dict[int, list[asyncio.Server]] = {}
        # A server that is started again gets the address that it had.
        self._local_ports: dict[int, int] = {}
        self._updating = asyncio.Lock()
        self._has_old_agent = False

    async def update(self) -> list[str]:
        """Follow the sandbox's ports, and return a remark for each new one."""
        async with self._updating:
            try:
                ports = [] if self._has_old_agent else await self._workspace.ports.listening()
            except KeyvmError as error:
                self._has_old_agent = error.reason == "guest_feature_unavailable"
                return [self._advise_upgrade()] if self._has_old_agent else []
            for port in self._servers.keys() - ports:
                self._stop(port)
            new = [port for port in ports if port not in self._servers][: MAX_PORTS - len(self._servers)]
            return [await self._start(port) for port in new]

    def _advise_upgrade(self) -> str:
        return (
            "An earlier version of keyvm made this sandbox, so its servers get no URL and do not notice the "
            f"host's edits. The user can run `keyvm ws upgrade {self._workspace.view.workspace_key}`."
        )

    async def _start(self, port: int) -> str:
        async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.suppress(KeyvmError):
                await self._workspace.ports.carry(port, reader, writer)

        usual = port if any(port in numbers for numbers in _USUAL) else 0
        self._servers[port] = []
        for choice in (self._local_ports.get(port, usual), *[0] * _ATTEMPTS):
            if sockets := await asyncio.to_thread(_listen, choice):
                self._servers[port] = [await asyncio.start_server(carry, sock=one) for one in sockets]
                local = self._local_ports[port] = sockets[0].getsockname()[1]
                return f"Port {port} is listening. The user can open it at http://localhost:{local}/"
        return f"Port {port} is listening, but the host has no free port for it."

    def _stop(self, port: int) -> None:
        for server in self._servers.pop(port):
            server.close()

    def close(self) -> None:
        for port in list(self._servers):
            self._stop(port)
