"""Runs a server as a program, with the protocol on stdout and JSON logs on stderr."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server

from keyvm.common.errors import KeyvmError
from keyvm.common.logs import log_to_stderr
from keyvm.common.version import VERSION
from keyvm.mcp.config import Config, load_config

log = logging.getLogger(__name__)

BAD_CONFIGURATION = 2


def serve(service: str, create: Callable[[Config], Server[Any]]) -> None:
    """Serve until stdin closes or a signal comes."""
    try:
        config = load_config(os.environ)
    except KeyvmError as error:
        log_to_stderr(service)
        log.error("configuration error: %s", error)
        sys.exit(BAD_CONFIGURATION)
    log_to_stderr(service, config.log_level)
    asyncio.run(_run(create(config), config))


async def _run(server: Server[Any], config: Config) -> None:
    loop = asyncio.get_running_loop()
    serving = anyio.CancelScope()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(serving.cancel))
    async with stdio_server() as (incoming, outgoing):
        fields = {"version": VERSION, "api_url": config.client.api_url, "workspace_key": config.pinned_key}
        log.info("ready", extra={"fields": fields})
        with serving:
            await server.run(incoming, outgoing, server.create_initialization_options())
        if serving.cancel_called:
            # Calls have cleaned up by now, but the thread that reads stdin cannot be interrupted.
            os._exit(0)
