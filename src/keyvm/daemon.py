"""The daemon: one for each home."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import ssl
import sys
from collections.abc import Callable, Iterator

import filelock
import uvicorn
from fastapi import FastAPI

from keyvm.accounts.service import Accounts
from keyvm.accounts.tokens import Tokens
from keyvm.api.app import create_app
from keyvm.api.context import Services
from keyvm.billing.plans import Plans, load_plans
from keyvm.billing.service import Billing
from keyvm.builds.service import Builds
from keyvm.console import Console
from keyvm.errors import KeyvmError
from keyvm.file_first.executions import Executions
from keyvm.file_first.nodes import Trees
from keyvm.file_first.revisions import Revisions
from keyvm.home import Home
from keyvm.host.files import write_atomically
from keyvm.hosted import Hosted
from keyvm.housekeeping.pruning import Housekeeping
from keyvm.listening import Listeners, open_listeners
from keyvm.logs import log_to_stderr
from keyvm.models.accounts import DaemonAddress
from keyvm.moving.service import Moving
from keyvm.ports.exposures import Exposures
from keyvm.ports.server import PortServer
from keyvm.runtimes.choice import Runtimes
from keyvm.settings import DaemonSettings, load_daemon_settings
from keyvm.store.database import Store
from keyvm.workspaces.service import Workspaces

_OBJECTS_BETWEEN_COLLECTIONS = 2000
_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn raises a caught signal again at its end, before the machines would be saved."""
        with super().capture_signals():
            yield
            self._captured_signals.clear()


def serve(home: Home, *, allows_plain_http: bool = False) -> None:
    """Runs until SIGTERM, SIGINT or `keyvm stop`, each of which suspends every workspace."""
    settings = load_daemon_settings()
    plans = load_plans(settings.plans_file or home.plans)
    home.create()
    home.root.chmod(0o700)
    if sys.platform == "linux" and home.root.stat().st_gid != os.getgid():
        # As after `sudo mkdir` and `chown`. A jail could not enter it, since it has only our own ids.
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
    with lock:
        serving = _serve(home, settings, plans, open_listeners(home, settings, allows_plain_http))
        if sys.platform == "win32":
            asyncio.run(serving)
        else:
            import uvloop

            uvloop.run(serving)


def _server(app: FastAPI, settings: DaemonSettings, tls: ssl.SSLContext | None = None) -> _Server:
    config = uvicorn.Config(
        app,
        lifespan="off",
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


async def _assemble(
    stack: contextlib.AsyncExitStack,
    home: Home,
    settings: DaemonSettings,
    plans: Plans,
    listeners: Listeners,
    exit: Callable[[], object],
) -> Services:
    store = stack.enter_context(contextlib.closing(Store(home.database)))
    await store.migrate()
    accounts = Accounts(store, settings, await Tokens.load(store))
    await accounts.load(home.api_key)
    workspaces = Workspaces(home, settings, store, Runtimes(settings, home), accounts.directory.projects)
    stack.push_async_callback(workspaces.close)
    exposures = Exposures(store, listeners.ports.url_pattern)
    await exposures.load()
    workspaces.idling.exposed_ports = exposures.ports_of
    workspaces.lifecycle.on_deleted.append(exposures.close_all)
    builds, revisions = Builds(store, workspaces, home.build_logs), Revisions(store, Trees(workspaces.blobs))
    executions = Executions(store, workspaces, revisions, home.checkouts)
    workspaces.performer.before_delete.append(executions.forget)
    billing = Billing(store, accounts, workspaces, revisions, plans)
    await billing.load()
    await executions.load()
    await workspaces.reconcile()
    await stack.enter_async_context(billing.running())
    await builds.go_on()
    housekeeping = Housekeeping(home, store, workspaces, executions)
    moving = Moving(home, store, workspaces, housekeeping.lock)
    await moving.staging.clear()
    url = f"http://127.0.0.1:{listeners.local.getsockname()[1]}"
    return Services(
        accounts,
        billing,
        workspaces,
        exposures,
        builds,
        revisions,
        executions,
        housekeeping,
        moving,
        url,
        settings.public_url,
        exit,
    )


async def _serve(home: Home, settings: DaemonSettings, plans: Plans, listeners: Listeners) -> None:
    async with contextlib.AsyncExitStack() as stack:
        services = await _assemble(
            stack, home, settings, plans, listeners, lambda: setattr(server, "should_exit", True)
        )
        hosted = await stack.enter_async_context(contextlib.aclosing(Hosted(services.accounts, services.url)))
        app, ports = create_app(services, Console(), hosted), listeners.ports
        server = _server(app, settings)
        address = DaemonAddress(pid=os.getpid(), url=services.url, ports_port=ports.port)
        write_atomically(home.daemon_address, address.model_dump_json())
        # The command line put collections off. From here they skip what is loaded, and can be frequent.
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        _log.info(
            "serving",
            extra={"fields": {"url": services.url, "public_url": settings.public_url, "pid": os.getpid()}},
        )
        async with PortServer(services.exposures, services.workspaces).serving(ports.sockets, ports.tls):
            if listeners.public:
                await _serve_both(
                    server, _server(app, settings, listeners.tls), listeners.local, listeners.public
                )
            else:
                await server.serve([listeners.local])
        await services.workspaces.suspend_everything()
        _log.info("stopped")


async def _serve_both(first: _Server, second: _Server, local: socket.socket, public: socket.socket) -> None:
    """The first takes the signals."""
    serving = asyncio.create_task(second._serve([public]))
    try:
        await first.serve([local])
    finally:
        second.should_exit = True
        await serving
