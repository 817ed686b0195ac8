"""gVisor ignores the setuid bit, so a stand-in asks the agent to start the real sudo as root."""

import asyncio
import contextlib
import os
import re
import resource
import signal
import socket
import struct

from keyvm.guest.gvisor import stand_ins
from keyvm.guest.gvisor.sudo_client import ADDRESS, MAX_REQUEST_BYTES, SIGNALS
from keyvm.guest.process_groups import CommandGroup, Supervisor
from keyvm.guest.processes import Processes
from keyvm.guest.users import User, find_user

_REAL = "/usr/bin/sudo"
_ROOT = User("root", 0, 0, (), "/root")
# sudo closes, one by one, every descriptor that it could have.
_OPEN_FILES = 4096
_CREDENTIALS = struct.Struct("iII")
_MAY_DO_ANYTHING = re.compile(rb"^\s*\((ALL|root)[^)]*\) NOPASSWD: ALL$", re.MULTILINE)
# With these sudo runs no command, and takes no variables.
_NO_COMMAND = re.compile(r"-[nAS]*[ehKklVv].*|--(edit|help|list|validate|version|re\w+-timestamp)")


class Sudo:
    def __init__(self, processes: Processes, supervisor: Supervisor) -> None:
        self._processes = processes
        self._supervisor = supervisor
        self._loop = asyncio.get_running_loop()
        self._calls: set[asyncio.Task[None]] = set()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(ADDRESS)
        self._listener.listen(128)
        os.chmod(ADDRESS, 0o666)
        self._loop.add_reader(self._listener, self._accept)
        stand_ins.install("sudo", "sudo_client")

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            caller, _ = self._listener.accept()
            caller.setblocking(False)
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
            self._loop.add_reader(caller, self._begin, caller)

    def _begin(self, caller: socket.socket) -> None:
        self._loop.remove_reader(caller)
        call = self._loop.create_task(self._serve(caller))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    async def _serve(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            try:
                answer = str(await self._run(caller))
            except (OSError, ValueError, LookupError, struct.error) as error:
                answer = f"sudo: {error}"
            finally:
                self._loop.remove_reader(caller)
            caller.send(answer.encode(errors="replace"))

    async def _run(self, caller: socket.socket) -> int:
        _, ancillary, _, _ = caller.recvmsg(1, 128, socket.MSG_CMSG_CLOEXEC)
        parts = {kind: data for _, kind, data in ancillary}
        descriptors = memoryview(parts[socket.SCM_RIGHTS]).cast("i").tolist()
        try:
            request, stdin, stdout, stderr = descriptors
            pid, uid, gid = _CREDENTIALS.unpack(parts[socket.SCM_CREDENTIALS])
            (group,) = (group for group in self._supervisor.groups if pid in group.pids())
            name = (find_user(str(uid)) or _ROOT).name
            if uid and not await self._may_do_anything(name, group):
                raise PermissionError(f"on gVisor a user needs the rule NOPASSWD: ALL, and {name} lacks it")
            count, *words = map(os.fsdecode, os.pread(request, MAX_REQUEST_BYTES, 0).split(b"\0"))
            arguments = words[: int(count)]
            pairs = (entry.partition("=") for entry in words[int(count) :])
            if arguments and not _NO_COMMAND.fullmatch(arguments[0]):
                arguments[:0] = [f"SUDO_USER={name}", f"SUDO_UID={uid}", f"SUDO_GID={gid}"]
            env = {variable: value for variable, _, value in pairs if variable}
            child, ended = self._spawn(arguments, group, env, f"/proc/{pid}/cwd", (stdin, stdout, stderr))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._loop.add_reader(caller, self._forward_signal, caller, child)
        return await ended

    def _spawn(
        self,
        arguments: list[str],
        group: CommandGroup,
        env: dict[str, str],
        cwd: str,
        stdio: tuple[int, int, int],
    ) -> tuple[int, asyncio.Future[int]]:
        ended: asyncio.Future[int] = self._loop.create_future()
        with group.entered():
            pid = self._processes.spawn(
                [_REAL, *arguments], env=env, cwd=cwd, user=_ROOT, stdio=stdio, on_exit=ended.set_result
            )
        with contextlib.suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
        return pid, ended

    async def _may_do_anything(self, name: str, group: CommandGroup) -> bool:
        """Tell whether the user may do anything. Run by root, sudo would not apply a narrower rule."""
        with open(os.memfd_create("listing"), "r+b", buffering=0) as listing:
            output = listing.fileno()
            await self._spawn(["-l", "-U", name], group, {}, "/", (output, output, output))[1]
            return bool(_MAY_DO_ANYTHING.search(os.pread(output, 1 << 20, 0)))

    def _forward_signal(self, caller: socket.socket, pid: int) -> None:
        with contextlib.suppress(OSError):
            if not (numbers := caller.recv(1)):
                self._loop.remove_reader(caller)
            number = numbers[0] if numbers else signal.SIGHUP
            if number in SIGNALS:
                os.kill(pid, number)
