"""Opens WebSockets, and reports their refusals and failures like those of any other request."""

import asyncio
import socket
from functools import partial
from typing import Any

import httpx
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus, WebSocketException

from keyvm.client.connection.challenge import ANSWER_SECONDS, check_server
from keyvm.client.connection.routes import Route
from keyvm.client.connection.wire import RefusedError

# The daemon may have to wake the workspace first.
_HANDSHAKE_SECONDS = 180


async def _checked_connection(route: Route, api_key: str) -> socket.socket:
    url = httpx.URL(route.url)
    connection = await asyncio.to_thread(socket.create_connection, (url.host, url.port or 80), ANSWER_SECONDS)
    connection.setblocking(False)
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            write = partial(loop.sock_sendall, connection)
            await check_server(route.url, api_key, write, partial(loop.sock_recv, connection))
    except BaseException:
        connection.close()
        raise
    return connection


async def _connect_options(route: Route, api_key: str) -> dict[str, Any]:
    if route.socket:
        return {"unix": True, "path": route.socket}
    if route.needs_proof:
        return {"sock": await _checked_connection(route, api_key)}
    return {"ssl": route.pinned} if route.pinned else {}


async def open_socket(route: Route, url: httpx.URL, api_key: str, credential: str) -> httpx.Response:
    """Open a WebSocket with `credential`. On plain HTTP, the server first proves that it knows `api_key`."""
    try:
        opened = await connect(
            str(url.copy_with(scheme=url.scheme.replace("http", "ws"))),
            additional_headers={"Authorization": f"Bearer {credential}"},
            proxy=True if route.uses_proxy else None,
            compression=None,
            open_timeout=_HANDSHAKE_SECONDS,
            # A peer that is held back by its reader answers no ping.
            ping_timeout=None,
            **await _connect_options(route, api_key),
        )
    except InvalidStatus as refusal:
        answer = refusal.response
        request = httpx.Request("GET", url)
        headers = list(answer.headers.raw_items())
        response = httpx.Response(
            answer.status_code, headers=headers, content=bytes(answer.body), request=request
        )
        raise RefusedError.from_response(response) from None
    except (OSError, WebSocketException) as error:
        raise httpx.ConnectError(str(error)) from error
    return httpx.Response(101, extensions={"socket": opened})
