"""Serving the agent's calls, each on a connection of its own."""

import asyncio
import contextlib
import traceback
from collections.abc import Awaitable, Callable, Mapping

from keyvm.protocol.messages import Message, RefusalError, receive, send
from keyvm.protocol.racing import until_first_ends


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def read(self) -> bytes:
        """Nothing at the end."""
        return await self._reader.read(1 << 16)

    async def read_exactly(self, size: int) -> bytes:
        return await self._reader.readexactly(size)

    async def write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.close()


Handler = Callable[[Message, Channel], Awaitable[Message | None]]


async def _answer(handler: Handler, request: Message, channel: Channel) -> None:
    try:
        answer = await handler(request, channel)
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


async def serve(path: str, handlers: Mapping[str, Handler], two_way: tuple[str, ...] = ()) -> None:
    """A call is cancelled when its caller leaves. One that is `two_way` notices that itself."""

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(Channel(reader, writer)) as channel, contextlib.suppress(OSError, EOFError):
            request = await receive(channel)
            answering = _answer(handlers[name := request.fields["call"]], request, channel)
            await (answering if name in two_way else until_first_ends(answering, channel.read()))

    server = await asyncio.start_unix_server(accept, path)
    print("ready", flush=True)
    await server.serve_forever()
