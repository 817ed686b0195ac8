"""The live viewer: noVNC's page, and its connections to the X server."""

import asyncio
import contextlib
import mimetypes
from collections.abc import Awaitable, Callable
from pathlib import Path

from websockets import ConnectionClosed, Headers, Request, Response
from websockets.asyncio.server import Server, ServerConnection, serve

from keyvm.guest.helpers.calls import Channel
from keyvm.guest.helpers.display import XServer
from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.desktop import VIEWER_PORTS
from keyvm.protocol.messages import RefusalError
from keyvm.protocol.rfb import ViewOnly

_NOVNC = Path("/usr/share/novnc")
_PAGE = Path(__file__).with_name("viewer.html")


async def carry(
    x_server: XServer,
    read: Callable[[], Awaitable[bytes]],
    write: Callable[[bytes], Awaitable[None]],
    interactive: bool,
) -> None:
    """Carry one VNC client's connection until either side ends it."""
    view_only = ViewOnly()

    async def pass_in() -> None:
        while data := await read():
            await server.write(data if interactive else view_only.passed(data))

    async def pass_out() -> None:
        while data := await server.read():
            await write(data)

    with contextlib.suppress(OSError, ValueError, ConnectionClosed):
        server = Channel(*await asyncio.open_unix_connection(x_server.vnc_path))
        with contextlib.closing(server):
            await until_first_ends(pass_in(), pass_out())


def _file(path: str, interactive: bool) -> tuple[str, bytes] | None:
    if path == "/":
        return "text/html", _PAGE.read_bytes().replace(b"INTERACTIVE", str(interactive).lower().encode())
    file = _NOVNC / path.lstrip("/")
    if path.startswith(("/core/", "/vendor/")) and ".." not in file.parts and file.is_file():
        return mimetypes.guess_type(file)[0] or "text/plain", file.read_bytes()
    return None


async def open_viewer(
    x_server: XServer,
    interactive: bool,
    controlled: Callable[[bool], contextlib.AbstractContextManager[None]],
) -> Server:
    def answer_http(connection: ServerConnection, request: Request) -> Response | None:
        # keyvm adds this header. A page in the workspace's own browser cannot.
        if "X-Forwarded-Host" not in request.headers:
            return connection.respond(403, "Use the link that keyvm gives.\n")
        if (path := request.path.partition("?")[0]) == "/vnc":
            return None
        if not (found := _file(path, interactive)):
            return connection.respond(404, "The viewer has no such file.\n")
        headers = {
            "Content-Type": found[0],
            "Content-Length": str(len(found[1])),
            "Cache-Control": "no-store",
        }
        return Response(200, "OK", Headers(headers), found[1])

    async def watch(connection: ServerConnection) -> None:
        asks_for_control = bool(connection.request and connection.request.path.endswith("?control"))
        with contextlib.suppress(RefusalError), controlled(interactive and asks_for_control):
            await x_server.running()
            await carry(x_server, lambda: connection.recv(decode=False), connection.send, interactive)

    port = VIEWER_PORTS[interactive]
    return await serve(
        watch, "127.0.0.1", port, process_request=answer_http, compression=None, ping_interval=None
    )
