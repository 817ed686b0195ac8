"""Finds the daemon of a KEYVM_HOME, and starts it."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import filelock
import httpx
from pydantic import ValidationError

from keyvm.client.connection.routes import local_route
from keyvm.common.errors import KeyvmError
from keyvm.common.home import Home, cache_folder
from keyvm.common.logs import redact
from keyvm.models.accounts import DaemonAddress

if TYPE_CHECKING:
    import psutil

_START_SECONDS = 180
_POLL_SECONDS = 0.02
_QUOTED_LOG_BYTES = 2000
_DETACHED = 0
if sys.platform == "win32":
    _DETACHED = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP


def _try_to_take(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        return False
    return True


class LocalDaemon:
    """One home's daemon. `env` overrides the environment, both to find the home and to start a daemon."""

    def __init__(self, env: Mapping[str, str]) -> None:
        folders = {"KEYVM_HOME": Home.from_environment().root, "KEYVM_CACHE": cache_folder()}
        folders |= {name: Path(env[name]).expanduser().absolute() for name in folders if env.get(name)}
        self.home = Home(folders["KEYVM_HOME"])
        self._env = {**os.environ, **env} | {name: str(folder) for name, folder in folders.items()}

    def is_alive(self) -> bool:
        return self.home.has_daemon()

    def read_key(self) -> str:
        return self.home.api_key.read_text().strip()

    async def wait_until_gone(self) -> None:
        while self.is_alive():
            await anyio.sleep(_POLL_SECONDS)

    async def find(self) -> DaemonAddress | None:
        """Return the daemon's address, or None if no daemon runs. Wait for a daemon that is starting."""
        with anyio.move_on_after(_START_SECONDS):
            while self.is_alive():
                if address := await self._answering():
                    return address
                if self._earlier_release():
                    raise KeyvmError(
                        "conflict",
                        f"The daemon of {self.home.root} is that of an earlier keyvm.",
                        reason="daemon_outdated",
                        hint="Run `keyvm stop`, which suspends its workspaces, and try again.",
                    )
                await anyio.sleep(_POLL_SECONDS)
            return None
        raise self._not_answering()

    def serving(self, url: str) -> DaemonAddress | None:
        """Return the daemon's address if it lives and this is its URL, as after `keyvm env`."""
        with contextlib.suppress(OSError):
            address = self._read_address()
            if address and address.channel and address.url == url.rstrip("/") and self.is_alive():
                return address
        return None

    def has_had(self, url: str) -> bool:
        """Tell whether a daemon of this home has listened at this URL."""
        with contextlib.suppress(OSError):
            if address := self._read_address():
                return url in (address.url, *(f"http://127.0.0.1:{port}" for port in address.former_ports))
        return False

    async def _answering(self) -> DaemonAddress | None:
        if not (address := self._read_address()) or not address.channel:
            return None
        with local_route(self.home, address) as route:
            async with httpx.AsyncClient(**route.http_options(httpx.AsyncHTTPTransport)) as http:
                try:
                    await http.get(f"{route.url}/v1/health")
                except httpx.TransportError:
                    return None
        # The address may have been the previous daemon's. A new daemon writes its own before it answers.
        return self._read_address()

    def _earlier_release(self) -> "psutil.Process | None":
        """Return the daemon's process if it is of a release without the socket, which can only be stopped."""
        if not (address := self._read_address()) or address.channel or not self.is_alive():
            return None
        import psutil

        with contextlib.suppress(psutil.Error):
            # A later process may have got the same id.
            if (
                process := psutil.Process(address.pid)
            ).create_time() < self.home.daemon_address.stat().st_mtime + 1:
                return process
        return None

    def stop_earlier_release(self) -> bool:
        """Signal an earlier release's daemon to suspend its workspaces and exit. Tell whether one ran."""
        if process := self._earlier_release():
            process.terminate()
        return bool(process)

    async def find_or_start(self) -> DaemonAddress:
        start_lock = filelock.FileLock(self.home.start_lock)
        try:
            self.home.create()
            with anyio.move_on_after(_START_SECONDS):
                while not _try_to_take(start_lock):
                    await anyio.sleep(_POLL_SECONDS)
                return await self.find() or await self._start()
        except OSError as error:
            raise _not_started(f"{error}.", "Set KEYVM_HOME to a folder that you can write to.") from error
        finally:
            start_lock.release()
        raise self._not_answering()

    async def _start(self) -> DaemonAddress:
        with self.home.daemon_log.open("ab") as log:
            log_start = log.tell()
            process = subprocess.Popen(
                [sys.executable, "-m", "keyvm", "serve"],
                env=self._env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                creationflags=_DETACHED,
            )
        # The daemon may outlive this process. If it does not, it must not stay a zombie.
        threading.Thread(target=process.wait, name="keyvm-reaper", daemon=True).start()
        # If our process exits while the lock is held, it lost a race with a `keyvm serve`, which we then use.
        while process.returncode is None or self.is_alive():
            if address := await self._answering():
                return address
            await anyio.sleep(_POLL_SECONDS)
        raise _not_started(
            f"It exited with code {process.returncode}. Its log ends:\n{self._read_log(log_start)}\n",
            f"Run `keyvm doctor`, and see {self.home.daemon_log}.",
        )

    def _read_address(self) -> DaemonAddress | None:
        try:
            return DaemonAddress.model_validate_json(self.home.daemon_address.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def _read_log(self, start: int) -> str:
        with self.home.daemon_log.open("rb") as log:
            log.seek(start)
            return redact(log.read().decode(errors="replace"))[-_QUOTED_LOG_BYTES:].strip()

    def _not_answering(self) -> KeyvmError:
        return KeyvmError(
            "service_unavailable",
            f"The daemon of {self.home.root} has not answered for {_START_SECONDS} s.",
            reason="daemon_not_answering",
            hint=f"See {self.home.daemon_log}.",
            retryable=True,
        )


def _not_started(why: str, hint: str) -> KeyvmError:
    return KeyvmError(
        "service_unavailable", f"The daemon could not start. {why}", reason="daemon_start_failed", hint=hint
    )
