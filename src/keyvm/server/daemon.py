"""The daemon: one for each home."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import ssl
import sys
from collections.abc import Iterator

import filelock
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home
from keyvm.common.logs import log_to_stderr
from keyvm.common.settings import DaemonSettings, load_daemon_settings
from keyvm.features.billing.plans import Plans, load_plans
from keyvm.models.accounts import DaemonAddress
from keyvm.runtimes.host.files import write_atomically
from keyvm.server.api.app import create_app
from keyvm.server.api.limits import BoundedHttp
from keyvm.server.assembly import Assembly
from keyvm.server.console import Console
from keyvm.server.e2b import E2bFront
from keyvm.server.e2b.hosts import SandboxHosts
from keyvm.server.hosted_mcp import Hosted
from keyvm.server.listeners import Channel, Listeners, open_channel, open_listeners

_OBJECTS_BETWEEN_COLLECTIONS = 2000
_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Keep uvicorn from raising a caught signal again at its end, before machines are saved."""
        with super().capture_signals():
            yield
            self._captured_signals.clear()


def serve(home: Home, *, allows_plain_http: bool = False, kind: type[Assembly] = Assembly) -> None:
    """Serve until SIGTERM, SIGINT or `keyvm stop`, each of which suspends every workspace."""
    settings = load_daemon_settings()
    plans = load_plans(settings.plans_file or home.plans)
    home.create()
    home.root.chmod(0o700)
    if sys.platform == "linux" and home.root.stat().st_gid != os.getgid():
        # `sudo mkdir` and `chown` leave another group. A jail has only our own ids, and could not enter.
        os.chown(home.root, -1, os.getgid())
    try:
        # Clients hold the lock for a moment to see whether a daemon lives.
        lock = filelock.FileLock(home.daemon_lock).acquire(timeout=2, poll_interval=0.01)
    except filelock.Timeout:
        raise KeyvmError(
            "conflict",
            f"A daemon is serving {home.root} already.",
            hint="See `keyvm status`, or run `keyvm stop`.",
        ) from None
    log_to_stderr("keyvm", settings.log_level)
    with lock, open_channel(home) as channel:
        listeners = open_listeners(home, settings, allows_plain_http)
        serving = _serve(home, settings, plans, listeners, channel, kind)
        if sys.platform == "win32":
            asyncio.run(serving)
        else:
            import uvloop

            uvloop.run(serving)


def _is_fault(record: logging.LogRecord) -> bool:
    """Tell a fault from a request that still waited, for events or a command, when the daemon stopped."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _server(app: ASGIApp, settings: DaemonSettings, tls: ssl.SSLContext | None = None) -> _Server:
    logging.getLogger("uvicorn.error").addFilter(_is_fault)
    config = uvicorn.Config(
        app,
        lifespan="off",
        http=BoundedHttp,
        ws="websockets-sansio",
        ws_per_message_deflate=False,
        ws_max_size=2 << 20,
        # Some clients read a terminal only now and then, and would miss a ping.
        ws_ping_interval=None,
        log_config=None,
        access_log=False,
        server_header=False,
        # A proxy on this host may say whom it serves.
        proxy_headers=bool(settings.public_url and not tls),
        timeout_keep_alive=330,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = tls
    return _Server(config)


async def _serve(
    home: Home,
    settings: DaemonSettings,
    plans: Plans,
    listeners: Listeners,
    channel: Channel,
    kind: type[Assembly],
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        assembly = kind(stack, home, settings, lambda: setattr(server, "should_exit", True))
        await assembly.start(plans, listeners)
        services = assembly.services
        hosted = await stack.enter_async_context(contextlib.aclosing(Hosted(services.accounts, services.url)))
        app = await assembly.front(create_app(services, Console(), hosted, listeners.former_ports))
        app = await stack.enter_async_context(contextlib.aclosing(E2bFront(app, services, settings, home)))
        port_server = assembly.port_server()
        port_server.otherwise = SandboxHosts(services, settings, port_server).serve
        ports = listeners.ports
        tls_port = channel.listener.getsockname()[1] if channel.tls else None
        app = _as_from_loopback(app, services.url, tls_port)
        server = _server(app, settings)
        sockets = [listeners.local]
        others = [(_server(app, settings, listeners.tls), listeners.public)] if listeners.public else []
        if channel.tls:
            others.append((_server(app, settings, channel.tls), channel.listener))
        else:
            sockets.append(channel.listener)
        address = DaemonAddress(
            pid=os.getpid(),
            url=services.url,
            ports_port=ports.port,
            channel="tls" if channel.tls else "socket",
            tls_port=tls_port,
            certificate=channel.certificate,
            former_ports=listeners.former_ports,
        )
        await asyncio.to_thread(write_atomically, home.daemon_address, address.model_dump_json())
        # The command line delayed garbage collection. From here it skips what is loaded, and can be frequent.
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        _log.info(
            "serving",
            extra={"fields": {"url": services.url, "public_url": settings.public_url, "pid": os.getpid()}},
        )
        async with port_server.serving(ports.sockets, ports.tls):
            await _serve_all(server, sockets, others)
        await assembly.stop()
        _log.info("stopped")


async def _serve_all(
    first: _Server, sockets: list[socket.socket], others: list[tuple[_Server, socket.socket]]
) -> None:
    """Run the servers. The first takes the signals, and the others end with it."""
    serving = [asyncio.create_task(server._serve([listener])) for server, listener in others]
    try:
        await first.serve(sockets)
    finally:
        for server, _ in others:
            server.should_exit = True
        await asyncio.gather(*serving)


def _as_from_loopback(app: ASGIApp, url: str, tls_port: int | None) -> ASGIApp:
    """Show the channel's requests as sent to the daemon's URL, so that the links in their answers work."""
    host = url.removeprefix("http://").encode()

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["server"] or scope["server"][1] in (None, tls_port):
            scope["scheme"] = "http" if scope["type"] == "http" else "ws"
            scope["client"] = ("127.0.0.1", 0)
            scope["headers"] = [
                (name, host if name == b"host" else value) for name, value in scope["headers"]
            ]
        await app(scope, receive, send)

    return serve
