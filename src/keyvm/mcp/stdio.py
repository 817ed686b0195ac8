"""Runs a server as a program, with the protocol on stdout and JSON logs on stderr."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import anyio
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server

from keyvm.common.errors import KeyvmError
from keyvm.common.logs import log_to_stderr
from keyvm.common.version import VERSION
from keyvm.mcp.config import Config, load_config
from keyvm.mcp.pipes import Pipes

log = logging.getLogger(__name__)

BAD_CONFIGURATION = 2
# A list that was given from a recording may have to be taken back.
_LISTS_CHANGE = NotificationOptions(tools_changed=True)


class _Streams:
    """This gives the pipes the shape of the SDK's files, which would go through a thread for each line."""

    def __init__(self, pipes: Pipes) -> None:
        self._pipes = pipes

    async def __aiter__(self) -> AsyncIterator[str]:
        loop = asyncio.get_running_loop()
        arrived = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(arrived.set)

        self._pipes.on_line = wake
        while True:
            while not self._pipes.lines:
                await arrived.wait()
                arrived.clear()
            if not (line := self._pipes.lines.popleft()):
                return
            yield line

    async def write(self, line: str) -> None:
        self._pipes.send(line)

    async def flush(self) -> None:
        """Do nothing, since each line is sent as it is written."""


def serve(service: str, create: Callable[[Config], Server[Any]], pipes: Pipes) -> None:
    """Serve until stdin closes or a signal comes."""
    try:
        config = load_config(os.environ)
    except KeyvmError as error:
        log_to_stderr(service)
        log.error("configuration error: %s", error)
        sys.exit(BAD_CONFIGURATION)
    log_to_stderr(service, config.log_level)
    asyncio.run(_run(create(config), config, pipes))


async def _run(server: Server[Any], config: Config, pipes: Pipes) -> None:
    loop = asyncio.get_running_loop()
    serving = anyio.CancelScope()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(serving.cancel))
    streams = cast(anyio.AsyncFile[str], _Streams(pipes))
    async with stdio_server(streams, streams) as (incoming, outgoing):
        fields = {"version": VERSION, "api_url": config.client.api_url, "workspace_key": config.pinned_key}
        log.info("ready", extra={"fields": fields})
        with serving:
            await server.run(incoming, outgoing, server.create_initialization_options(_LISTS_CHANGE))
        if serving.cancel_called:
            # Calls have cleaned up by now, but the thread that reads stdin cannot be interrupted.
            os._exit(0)
