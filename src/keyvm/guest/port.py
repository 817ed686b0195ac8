"""The guest's end of the byte stream. Every HELLO from the host ends one link and starts the next."""

import asyncio
import contextlib
import os
import select
from collections.abc import Callable

from keyvm.protocol import AGENT_VERSION
from keyvm.protocol.frames import PADDING, Decoder, Kind, ProtocolError, encode
from keyvm.protocol.link import Link, LinkDownError, Stream

_PROBE_SECONDS = 0.2
_PAGE = 4096
_PAGES_PER_READ = 64
_MAX_WRITE = 32 * 1024
_CONGESTED_BYTES = 128 * 1024


class Port:
    def __init__(self, on_stream: Callable[[Stream], object]) -> None:
        self._descriptor = -1
        self._ended = asyncio.Event()
        self._on_stream = on_stream
        self._decoder = Decoder()
        self._link: Link | None = None
        self._unsent = bytearray()
        # The driver returns one page per read, but fills a whole vector in one system call.
        self._buffer = memoryview(bytearray(_PAGE * _PAGES_PER_READ))
        self._pages = [self._buffer[start : start + _PAGE] for start in range(0, len(self._buffer), _PAGE)]

    async def serve(self, descriptor: int, *, ends: bool = False) -> bool:
        """Serve the host, and tell whether it ever spoke. A line that never `ends` serves every host."""
        loop = asyncio.get_running_loop()
        self._descriptor = descriptor
        self._decoder = Decoder()
        self._link = None
        self._unsent.clear()
        self._ended.clear()
        # Edge-triggered, because a port polls as hung up for as long as no host is connected.
        with select.epoll() as edges:
            edges.register(descriptor, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
            loop.add_reader(edges, self._on_edge, edges)
            await (self._wait_for_end() if ends else asyncio.Event().wait())
            loop.remove_reader(edges)
        self._descriptor = -1
        if self._link:
            self._link.drop()
        return self._link is not None

    async def _wait_for_end(self) -> None:
        """Probe the line until it ends. One that was saved with the machine looks alive until it is used."""
        while not self._ended.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _PROBE_SECONDS)
            if self._link and not self._unsent:
                self._write(PADDING[:1])

    def open_stream(self) -> Stream:
        """Open a stream to the host, or raise LinkDownError."""
        if not self._link:
            raise LinkDownError
        return self._link.open()

    def _on_edge(self, edges: select.epoll) -> None:
        edges.poll(0)
        self._read()
        self._flush()

    def _read(self) -> None:
        while True:
            try:
                size = os.readv(self._descriptor, self._pages)
            except BlockingIOError:
                return
            except OSError:
                size = 0
            if not size:
                self._ended.set()
                return
            self._dispatch(bytes(self._buffer[:size]))

    def _dispatch(self, data: bytes) -> None:
        for frame in self._decoder.feed(data):
            if frame.kind == Kind.HELLO:
                self._start_link(nonce=frame.payload)
            elif self._link and self._link.is_up:
                try:
                    self._link.receive(frame)
                except ProtocolError:
                    self._link.drop()

    def _start_link(self, nonce: bytes) -> None:
        if self._link:
            self._link.drop()
        self._unsent.clear()
        self._link = Link(self._write, is_host=False, on_stream=self._on_stream)
        self._write(encode(Kind.HELLO, AGENT_VERSION, nonce))

    def _write(self, data: bytes) -> None:
        self._unsent += data
        self._flush()

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self._descriptor, self._unsent[:_MAX_WRITE])]
        except BlockingIOError:
            pass
        except OSError:
            self._ended.set()
        if self._link:
            self._link.set_congested(len(self._unsent) > _CONGESTED_BYTES)
