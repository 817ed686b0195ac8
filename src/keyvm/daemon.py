"""The daemon: one for each home, on loopback."""

import asyncio
import contextlib
import gc
import logging
import os
import socket
import sys
from collections.abc import Iterator
from urllib.parse import urlsplit

import filelock
import uvicorn
from pydantic import ValidationError

from keyvm.accounts.keys import Keys
from keyvm.accounts.tokens import Tokens
from keyvm.api.app import create_app
from keyvm.api.context import Services
from keyvm.builds.service import Builds
from keyvm.errors import KeyvmError
from keyvm.file_first.executions import Executions
from keyvm.file_first.nodes import Trees
from keyvm.file_first.revisions import Revisions
from keyvm.home import Home
from keyvm.host.files import write_atomically
from keyvm.housekeeping.pruning import Housekeeping
from keyvm.logs import log_to_stderr
from keyvm.models.accounts import DaemonAddress
from keyvm.moving.service import Moving
from keyvm.ports.exposures import Exposures
from keyvm.ports.listening import Listening, listen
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


def serve(home: Home) -> None:
    """Runs until SIGTERM, SIGINT or `keyvm stop`, each of which suspends every workspace."""
    settings = load_daemon_settings()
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
    last = _last_address(home)
    with lock, _listen(settings.port, last) as listener:
        serving = _serve(home, settings, listener, listen(settings, last.ports_port if last else None))
        if sys.platform == "win32":
            asyncio.run(serving)
        else:
            import uvloop

            uvloop.run(serving)


def _last_address(home: Home) -> DaemonAddress | None:
    with contextlib.suppress(OSError, ValidationError):
        return DaemonAddress.model_validate_json(home.daemon_address.read_bytes())
    return None


def _listen(port: int | None, last: DaemonAddress | None) -> socket.socket:
    """Without a setting, prefer the last port, so that addresses from `keyvm env` stay good."""
    if port:
        try:
            return socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise KeyvmError(
                "conflict", f"Port {port}: {error.strerror}.", hint="Change KEYVM_PORT."
            ) from None
    with contextlib.suppress(OSError):
        return socket.create_server(("127.0.0.1", (last and urlsplit(last.url).port) or 0))
    return socket.create_server(("127.0.0.1", 0))


async def _serve(home: Home, settings: DaemonSettings, listener: socket.socket, ports: Listening) -> None:
    async with contextlib.AsyncExitStack() as stack:
        store = stack.enter_context(contextlib.closing(Store(home.database)))
        await store.migrate()
        keys = Keys(store)
        await keys.ensure_operator_key(home.api_key)
        runtimes = Runtimes(settings, home)
        workspaces = Workspaces(home, settings, store, runtimes)
        stack.push_async_callback(workspaces.close)
        exposures = Exposures(store, ports.url_pattern)
        await exposures.load()
        workspaces.idling.exposed_ports, workspaces.lifecycle.on_deleted = (
            exposures.ports_of,
            exposures.close_all,
        )
        builds, revisions = (
            Builds(store, workspaces, home.build_logs),
            Revisions(store, Trees(workspaces.blobs)),
        )
        executions = Executions(store, workspaces, revisions, home.checkouts)
        workspaces.performer.before_delete.append(executions.forget)
        await executions.load()
        await workspaces.reconcile()
        await builds.go_on()
        housekeeping = Housekeeping(home, store, workspaces, executions)
        moving = Moving(home, store, workspaces, housekeeping.lock)
        await moving.staging.clear()

        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        services = Services(
            keys,
            await Tokens.load(store),
            workspaces,
            exposures,
            builds,
            revisions,
            executions,
            housekeeping,
            moving,
            url,
            lambda: setattr(server, "should_exit", True),
        )
        config = uvicorn.Config(
            create_app(services),
            lifespan="off",
            ws="websockets-sansio",
            ws_per_message_deflate=False,
            ws_max_size=2 << 20,
            # Some clients read a terminal only now and then, and would miss a ping.
            ws_ping_interval=None,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=330,
            timeout_graceful_shutdown=1,
        )
        server = _Server(config)
        write_atomically(
            home.daemon_address,
            DaemonAddress(pid=os.getpid(), url=url, ports_port=ports.port).model_dump_json(),
        )
        # The command line put collections off. From here they skip what is loaded, and can be frequent.
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        _log.info("serving", extra={"fields": {"url": url, "pid": os.getpid()}})
        async with PortServer(exposures, workspaces).serving(ports.sockets, ports.tls):
            await server.serve([listener])
        await workspaces.suspend_everything()
        _log.info("stopped")
