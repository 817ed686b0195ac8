"""Carrying one HTTP request into a guest and its answer out, a chunk at a time."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import h11

from keyvm.features.ports import gate
from keyvm.protocol.concurrency import until_first_ends
from keyvm.protocol.link import StreamClosedError

_MAX_HEAD_BYTES = 64 * 1024


class Peer:
    """One side of the proxy. `read` gives no bytes at the end."""

    def __init__(
        self, role: Any, read: Callable[[], Awaitable[bytes]], write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self.http = h11.Connection(role, _MAX_HEAD_BYTES)
        self.read = read
        self.write = write

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.read())
        return event

    async def send(self, *events: h11.Event) -> None:
        await self.write(b"".join(self.http.send(event) or b"" for event in events))


async def _pass_request_body(visitor: Peer, guest: Peer) -> None:
    """Forward the request's body, and then return only if the visitor goes away."""
    # A guest may answer without reading the body, and close.
    with contextlib.suppress(StreamClosedError):
        while isinstance(event := await visitor.receive(), h11.Data):
            await guest.send(event)
        await guest.send(h11.EndOfMessage())
    if visitor.http.their_state is not h11.SEND_BODY:
        if not (early := await visitor.read()):
            return
        visitor.http.receive_data(early)
    await asyncio.Future()


async def _pass_answer(
    visitor: Peer, guest: Peer, admitted: gate.Admitted, on_endless: Callable[[], object]
) -> None:
    while not isinstance(event := await guest.receive(), h11.EndOfMessage):
        if isinstance(event, h11.Data):
            await visitor.send(event)
        elif isinstance(event, h11.Response | h11.InformationalResponse):
            headers = gate.for_visitor(event, admitted)
            if event.status_code != 100 and b"content-length" not in dict(event.headers):
                on_endless()
            await visitor.send(
                type(event)(status_code=event.status_code, reason=event.reason, headers=headers)
            )
            if event.status_code == 101:
                return
        else:
            raise h11.RemoteProtocolError("it closed the connection")
    await visitor.send(h11.EndOfMessage())


async def _pass_bytes(source: Peer, target: Peer) -> None:
    await target.write(source.http.trailing_data[0])
    while data := await source.read():
        await target.write(data)


async def forward(
    visitor: Peer,
    guest: Peer,
    request: h11.Request,
    admitted: gate.Admitted,
    on_endless: Callable[[], object],
) -> None:
    """Proxy one request. Call `on_endless` for a stream or WebSocket, which nothing should await."""
    await guest.send(request)
    await until_first_ends(
        _pass_request_body(visitor, guest), _pass_answer(visitor, guest, admitted, on_endless)
    )
    if visitor.http.our_state is h11.SWITCHED_PROTOCOL:
        await until_first_ends(_pass_bytes(visitor, guest), _pass_bytes(guest, visitor))
