"""The guest's network: each lookup and each connection becomes a stream to the host, which decides."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable, Coroutine
from typing import cast

from keyvm.guest.network import capture, etc, inbound, names
from keyvm.protocol import desktop, methods
from keyvm.protocol.link import LinkDownError, Stream, StreamClosedError, relay, reset_on_close
from keyvm.protocol.messages import AnyRequest, Message, receive, send

_RESOLVER = "127.0.0.53"
_SSH_AGENT = "/run/keyvm/ssh-agent"
# While no daemon runs, nothing tells the guest so.
_ANSWER_SECONDS = 90
_WAKE_ANSWER_SECONDS = 30
_RETRY_SECONDS = 1
_NO_ANSWER = (LinkDownError, StreamClosedError, OSError)


class Network:
    def __init__(self, open_stream: Callable[[], Stream]) -> None:
        self._open_stream = open_stream
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._placeholders = names.Placeholders()
        self._versions: methods.NetworkVersions = {}
        self._trust_variables: dict[str, str] = {}
        self._mirror_variables: dict[str, str] = {}
        self.connections = 0
        self.last_closed = 0.0

        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listener.setblocking(False)
        self.capture()
        self._spawn(self._accept_connections(self._listener, self._carry))
        ssh_agent = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        ssh_agent.bind(_SSH_AGENT)
        os.chmod(_SSH_AGENT, 0o666)
        ssh_agent.listen()
        self._spawn(self._accept_connections(ssh_agent, self._carry_to_ssh_agent))
        self._resolver = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._resolver.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        self._resolver.bind((_RESOLVER, 53))
        self._loop.add_reader(self._resolver, self._read_query)
        # A full or damaged disk must still boot.
        with contextlib.suppress(OSError):
            etc.name_resolver(_RESOLVER)
            etc.rehearse_trust()

    def capture(self) -> None:
        capture.capture_connections(self._listener.getsockname()[1])

    async def configure(self, versions: methods.NetworkVersions) -> dict[str, str]:
        """Fetch what has changed, before user processes run, and return the variables for commands."""
        # If the host does not answer, the next wake tries again.
        if versions.get("trust") != self._versions.get("trust"):
            with contextlib.suppress(*_NO_ANSWER):
                etc.trust((await self._ask(methods.TRUST({}), _WAKE_ANSWER_SECONDS)).data)
                self._trust_variables = etc.TRUST_VARIABLES
                self._versions["trust"] = versions.get("trust")
        if versions.get("mirrors") != self._versions.get("mirrors"):
            with contextlib.suppress(*_NO_ANSWER):
                self._mirror_variables = (await self._ask(methods.MIRRORS({}), _WAKE_ANSWER_SECONDS)).fields
                self._versions["mirrors"] = versions.get("mirrors")
        return self._trust_variables | self._mirror_variables

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _ask(self, question: AnyRequest, seconds: float) -> Message:
        with contextlib.closing(self._open_stream()) as stream:
            return await _exchange(stream, question, seconds)

    def _read_query(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            packet, asker = self._resolver.recvfrom(1024)
            query = names.Query.parse(packet)
            if query.wants_address:
                self._spawn(self._look_up(query, asker))
            else:
                self._resolver.sendto(query.answer(names.NO_ERROR), asker)

    async def _look_up(self, query: names.Query, asker: tuple[str, int]) -> None:
        try:
            answer = await self._ask(methods.LOOKUP({"host": query.name}), _ANSWER_SECONDS)
        except _NO_ANSWER:
            packet = query.answer(names.SERVER_FAILURE)
        else:
            if _is_allowed(answer):
                packet = query.answer(names.NO_ERROR, self._placeholders.address_of(query.name))
            else:
                packet = query.answer(names.NO_SUCH_NAME)
        with contextlib.suppress(OSError):
            self._resolver.sendto(packet, asker)

    def listening_ports(self) -> set[int]:
        """Return the ports on which the user's programs listen."""
        own = {self._listener.getsockname()[1], *desktop.VIEWER_PORTS.values(), desktop.DEVTOOLS_PORT}
        return {one.port for one in inbound.listeners()} - own

    async def list_listening(self, _: object, __: Stream) -> Message:
        return Message({"ports": sorted(self.listening_ports())})

    async def _accept_connections(
        self, listener: socket.socket, carry: Callable[[socket.socket], Coroutine[None, None, None]]
    ) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._spawn(carry(connection))

    async def _carry_to_ssh_agent(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(*_NO_ANSWER), contextlib.closing(self._open_stream()) as stream:
            await send(stream, *methods.SSH_AGENT({}))
            await relay(stream, connection, stream.read)

    async def _carry(self, connection: socket.socket) -> None:
        task = asyncio.current_task()
        assert task
        with connection, contextlib.suppress(*_NO_ANSWER):
            reset_on_close(connection)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            address, port = capture.original_destination(connection)
            if address.startswith("127."):
                # The program dialled the listener itself, as a port scan does.
                return
            with contextlib.closing(self._open_stream()) as stream:
                question = methods.DIAL({"host": self._placeholders.host_of(address), "port": port})
                if _is_allowed(await _exchange(stream, question, _ANSWER_SECONDS)):
                    # After a close there may be data left to deliver; after the link drops, it is cut anyway.
                    stream.on_end = lambda: stream.closed_by_peer or task.cancel()
                    self.connections += 1
                    try:
                        await relay(stream, connection, stream.read)
                    finally:
                        self.connections -= 1
                        self.last_closed = time.monotonic()


def _is_allowed(answer: Message) -> bool:
    return cast(methods.Verdict, answer.fields)["ok"]


async def _exchange(stream: Stream, question: AnyRequest, seconds: float) -> Message:
    async with asyncio.timeout(seconds):
        await send(stream, *question)
        return await receive(stream)
