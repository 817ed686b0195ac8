"""A request carried to another node and its answer carried back, as the messages of ASGI."""

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keyvm.server.cluster.network.peers import Frame, Line, Peers

KIND = "request"
_END = {"type": "end"}
_SCOPE = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "root_path"),
    *("headers", "client", "server", "subprotocols", "extensions"),
)


def _is_last(message: Message) -> bool:
    return str(message["type"]).endswith(".disconnect")


async def relay(peers: Peers, node_id: str, scope: Scope, receive: Receive, send: Send) -> None:
    async with peers.exchange(
        node_id, KIND, scope={name: scope[name] for name in _SCOPE if name in scope}
    ) as line:

        async def pass_request() -> None:
            with contextlib.suppress(OSError):
                while not _is_last(message := await receive()):
                    await line.send(dict(message))
                await line.send(dict(message))

        passing = asyncio.create_task(pass_request())
        try:
            while (frame := await line.receive()) != _END:
                await send(_as_message(frame))
        finally:
            passing.cancel()
        await line.send(_END)


def _as_message(frame: Frame) -> Message:
    return frame | {"headers": list(map(tuple, frame["headers"]))} if frame.get("headers") else frame


async def answer(app: ASGIApp, first: Frame, line: Line) -> None:
    scope = dict(_as_message(first["scope"]))
    reading = asyncio.Lock()
    gone = {"type": f"{scope['type']}.disconnect", "code": 1006}
    last: Message | None = None
    is_quiet = False

    async def receive() -> Message:
        nonlocal last, is_quiet
        async with reading:
            if not last:
                try:
                    message = await line.receive()
                except OSError:
                    message = gone
                if not (is_quiet := message == _END) and not _is_last(message):
                    return message
                last = gone if is_quiet else message
            return last

    async def send(message: Message) -> None:
        await line.send(dict(message))

    await app(scope, receive, send)
    await line.send(_END)
    # A task of the app's may still be reading.
    async with reading:
        while not is_quiet:
            is_quiet = await line.receive() == _END
