"""A jailed process that outlives the daemon and can be found again from its folder."""

import asyncio
import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import psutil

from keyvm.common import faults
from keyvm.runtimes.host import cgroups

_LOG_BYTES = 2048


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """Yield a path that fits the 107 bytes of a socket's address, through a descriptor of its folder."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def listen(path: Path) -> socket.socket:
    """Bind a socket that is then handed to a process, so that nobody has to poll until that is ready."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with short_address(path) as address:
        listener.bind(address)
    listener.listen()
    return listener


def connect(path: Path) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    try:
        with short_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


async def attach(protocol: asyncio.BaseProtocol, connected: socket.socket) -> asyncio.BaseTransport:
    return (await asyncio.get_running_loop().create_unix_connection(lambda: protocol, sock=connected))[0]


class JailedProcess:
    """`NAME.pid` is locked for as long as the process lives, and bubblewrap itself writes the pid into it.

    The outermost of the processes around the jail is watched. It ends when the jailed one does, and if it
    is killed first, the jailed one is ended too, since it may have lost its mount guard.
    """

    def __init__(
        self, stem: Path, watched_pid: int, group: Path | None, child: subprocess.Popen[bytes] | None = None
    ) -> None:
        self.group = group
        self._cleaning_up: asyncio.Task[None] | None = None
        self._capped_log: IO[bytes] | None = None
        self._logged = b""
        self.stem = stem
        self._child = child
        self._outermost_pid = watched_pid
        self._watched = os.pidfd_open(watched_pid)
        self.exited = asyncio.Event()
        self.on_exit: Callable[[], object] = lambda: None
        asyncio.get_running_loop().add_reader(self._watched, self._on_exit)

    @classmethod
    def start(
        cls,
        stem: Path,
        jail: Sequence[str],
        argv: Sequence[str],
        sockets: Sequence[int],
        limits: cgroups.Limits | None = None,
        stdin: int = subprocess.DEVNULL,
        caps_log: bool = False,
    ) -> "JailedProcess":
        """Start a program in a jail. Raises BlockingIOError if one with this stem is running already."""
        pid_file = stem.with_suffix(".pid")
        pid_file.touch()
        with pid_file.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            group = cgroups.make_group(limits) if limits else None
            # runsc makes itself the owner of its standard streams.
            stem.with_suffix(".log").unlink(missing_ok=True)
            # bubblewrap closes `info` before the program runs, which is left with a read-only descriptor.
            log = _capped_file() if caps_log else stem.with_suffix(".log").open("wb")
            with pid_file.open("wb") as info, contextlib.nullcontext() if caps_log else log:
                os.fchmod(log.fileno(), 0o644)
                child = subprocess.Popen(
                    [*cgroups.command_prefix(group), *jail, "--info-fd", str(info.fileno()), "--", *argv],
                    stdin=stdin,
                    stdout=log,
                    stderr=log,
                    pass_fds=(lock.fileno(), info.fileno(), *sockets),
                    start_new_session=True,
                    cwd="/",
                )
        process = cls(stem, child.pid, group, child)
        process._capped_log = log if caps_log else None
        faults.reach("process.started")
        return process

    @classmethod
    async def find(cls, stem: Path) -> "JailedProcess | None":
        while _is_locked(stem.with_suffix(".pid")):
            if pid := _read_pid(stem):
                with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                    if outermost := _outermost_around(pid):
                        return cls(stem, outermost, cgroups.group_of(pid))
                    _kill_jailed(stem)
            # The process is just starting, or just ending.
            await asyncio.sleep(0.01)
        return None

    @property
    def pid(self) -> int | None:
        """Return the id of the program inside the jail."""
        return _read_pid(self.stem)

    def _on_exit(self) -> None:
        self.detach()
        if self._child:
            self._child.wait()
        if _is_locked(self.stem.with_suffix(".pid")):
            self._cleaning_up = asyncio.create_task(self._end_the_rest())
        else:
            self._announce_exit()

    async def _end_the_rest(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._outermost_pid, signal.SIGKILL)
        _kill_jailed(self.stem)
        while _is_locked(self.stem.with_suffix(".pid")):
            await asyncio.sleep(0.002)
        self._announce_exit()

    def _announce_exit(self) -> None:
        if self.group:
            self._cleaning_up = asyncio.create_task(cgroups.remove_group(self.group))
        self.exited.set()
        self.on_exit()

    def detach(self) -> None:
        if self._watched >= 0:
            asyncio.get_running_loop().remove_reader(self._watched)
            os.close(self._watched)
            self._watched = -1
        if self._capped_log:
            self.read_log()
            self._capped_log.close()
            self._capped_log = None

    def send_kill(self) -> bool:
        """Kill the process without waiting. Return False if bubblewrap has not written its id yet."""
        if self._watched < 0:
            return True
        # The processes around the jail end by themselves, unless somebody has stopped them.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._outermost_pid, signal.SIGCONT)
        return _kill_jailed(self.stem)

    async def kill(self) -> None:
        while not self.send_kill():
            await asyncio.sleep(0.01)
        await self.exited.wait()
        await cgroups.remove_group(self.group)

    def read_command(self) -> str:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/cmdline").read_text(errors="replace")
        return ""

    def read_log(self) -> str:
        if self._capped_log:
            self._logged = os.pread(self._capped_log.fileno(), _LOG_BYTES, 0).rstrip(b"\0")
        with contextlib.suppress(FileNotFoundError), self.stem.with_suffix(".log").open("rb") as log:
            self._logged = log.read(_LOG_BYTES)
        return self._logged.decode(errors="replace").strip()


def _capped_file() -> IO[bytes]:
    """Return a file in memory that cannot grow, since a guest can make QEMU log without end."""
    descriptor = os.memfd_create("log", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, 2 * _LOG_BYTES)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    return open(descriptor, "wb")


def _outermost_around(pid: int) -> int | None:
    """Return the process that was started for this jail, or None if it or bubblewrap has been killed."""
    bubblewrap = psutil.Process(pid).parent()
    if not bubblewrap or "--info-fd" not in bubblewrap.cmdline():
        return None
    leader = os.getsid(bubblewrap.pid)
    is_alive = psutil.pid_exists(leader) and psutil.Process(leader).status() != psutil.STATUS_ZOMBIE
    return leader if is_alive else None


def _kill_jailed(stem: Path) -> bool:
    if pid := _read_pid(stem):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return bool(pid)


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _read_pid(stem: Path) -> int | None:
    try:
        return int(json.loads(stem.with_suffix(".pid").read_text())["child-pid"])
    except (ValueError, FileNotFoundError):
        return None
