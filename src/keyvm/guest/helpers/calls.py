"""Serving the agent's calls, each on a connection of its own."""

import asyncio
import contextlib
import traceback
from typing import Any

from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.messages import Handler, Message, Method, RefusalError, Request, receive, routes_by, send


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        """Return the next bytes, or none at the end of the connection."""
        return await self._reader.read(1 << 16)

    async def read_exactly(self, size: int) -> bytes:
        return await self._reader.readexactly(size)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.close()


_Handler = Handler[Any, Channel, Message | None]


async def _answer(handler: _Handler, request: Message, channel: Channel) -> None:
    try:
        answer = await handler(Request(*request), channel)
    except RefusalError as refusal:
        answer = Message({"error": refusal.fields})
    except Exception as error:
        traceback.print_exc()
        message = f"The helper failed in {request.fields['call']}: {error!a}"
        answer = Message(
            {"error": RefusalError("internal_error", "agent_failed", message, "Please report this.").fields}
        )
    if answer:
        await send(channel, *answer)


async def serve(path: str, *routes: tuple[dict[str, str], _Handler], two_way: Method[Any]) -> None:
    """Serve calls for ever. Each is cancelled when its caller leaves, except `two_way`, which reads on."""
    handlers = routes_by("call", *routes)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(Channel(reader, writer)) as channel, contextlib.suppress(OSError, EOFError):
            request = await receive(channel)
            answering = _answer(handlers[name := request.fields["call"]], request, channel)
            await (answering if name == two_way.head["call"] else until_first_ends(answering, channel.read()))

    server = await asyncio.start_unix_server(accept, path)
    print("ready", flush=True)
    await server.serve_forever()
