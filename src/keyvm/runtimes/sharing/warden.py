"""Starts a jailed file server and holds each of its calls on a path to the rules.

Usage: warden SETTINGS_JSON COMMAND... The guest chooses the server's requests but does not run its code.
virtiofsd serves one at a time, and gVisor renames only while nothing else uses a name, so a name cannot
change between the verdict and the call. Were the warden to die, every held call would fail.
"""

import errno
import json
import os
import queue
import stat
import struct
import sys
import threading
from collections.abc import Callable
from typing import Any

from keyvm.runtimes.sharing import seccomp
from keyvm.runtimes.sharing.rules import Rules

_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_RESOLVE_IN_ROOT = 0x10
_AT_FDCWD = -100
_ONLY_FOR = {"setgroups": "virtiofsd", "syncfs": "virtiofsd", "fchownat": "runsc", "seccomp": "runsc"}

Check = Callable[[str], int]


class Caller:
    """The arguments of one held call."""

    def __init__(self, call: seccomp.Held, root: str) -> None:
        self.arguments = call.arguments
        self._process = f"/proc/{call.thread}"
        self._root = root

    def read(self, index: int, size: int) -> bytes:
        memory = os.open(f"{self._process}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.arguments[index])
        finally:
            os.close(memory)

    def descriptor(self, index: int) -> str:
        """As the warden can reach it."""
        (number,) = struct.unpack("i", struct.pack("I", self.arguments[index] & 0xFFFFFFFF))
        return f"{self._process}/cwd" if number == _AT_FDCWD else f"{self._process}/fd/{number}"

    def name(self, index: int) -> str:
        return os.fsdecode(self.read(index, 4097).partition(b"\0")[0])

    def path(self, index: int) -> str:
        """What the folder descriptor at `index` and the name after it mean, inside the jail."""
        folder, name = os.readlink(self.descriptor(index)), self.name(index + 1)
        if name.isdecimal() and folder.startswith("/proc/"):
            # That is how both servers reopen a file that they have looked up.
            return os.readlink(f"{self._process}/fd/{name}")
        if folder.startswith(self._root) and ("/" in name or name == ".."):
            raise PermissionError("only a hostile guest kernel sends such a name")
        return os.path.join(folder, name) if name else folder

    def is_plain_file(self, index: int) -> bool:
        return stat.S_ISREG(os.lstat(f"{self.descriptor(index)}/{self.name(index + 1)}").st_mode)


class Warden:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.root: str = settings["root"]
        self._owner = settings["owner"]
        self._folders = {str(number): folder for number, folder in enumerate(settings["folders"])}
        self._full_marks: dict[str, str] = settings["own"]
        self._rules = Rules(settings["hidden"], settings["protected"], settings["git_roots"])

    def _judge(self, check: Check, path: str, adds: bool = False) -> int:
        if not path.startswith(self.root + "/"):
            return 0
        number, _, inside = path.removeprefix(self.root + "/").partition("/")
        if number in self._full_marks:
            return errno.EDQUOT if adds and os.path.exists(self._full_marks[number]) else 0
        host_path = f"{self._folders.get(number, '')}/{inside}"
        # The kernel adds this to the path of a file that the host has replaced.
        return check(host_path) or check(host_path.removesuffix(" (deleted)"))

    def _judge_removal(self, check: Check, path: str) -> int:
        """The rules go by path, so the folders above the shared ones must keep their names."""
        return errno.EBUSY if (self.root + "/").startswith(path + "/") else self._judge(check, path)

    def _open(self, caller: Caller, flags: int) -> int:
        path = caller.path(0)
        if flags & os.O_PATH:
            return 0
        changes = bool(flags & _CHANGING)
        return self._judge(self._rules.change if changes else self._rules.read, path, adds=changes)

    def _chown(self, caller: Caller) -> int:
        """gVisor gives each new file to its creator. In a shared folder, all belong to the host's user."""
        if not caller.path(0).startswith(self.root + "/"):
            return 0
        if os.stat(caller.descriptor(0)).st_uid == os.getuid() != self._owner[0]:
            os.chown(caller.descriptor(0), *self._owner)
        return seccomp.PRETEND

    def verdict(self, name: str, caller: Caller) -> int:
        change, redirect = self._rules.change, self._rules.redirect
        match name:
            case "openat":
                return self._open(caller, caller.arguments[2])
            case "openat2":
                flags, _, resolve = struct.unpack("QQQ", caller.read(2, 24))
                return 0 if flags & os.O_PATH and resolve & _RESOLVE_IN_ROOT else self._open(caller, flags)
            case "mkdirat" | "mknodat" | "fchmodat":
                return self._judge(change, caller.path(0), adds=name != "fchmodat")
            case "unlinkat":
                return self._judge_removal(change, caller.path(0))
            case "fchmod":
                return self._judge(change, os.readlink(caller.descriptor(0)))
            case "fchownat":
                return self._chown(caller)
            case "symlinkat":
                return self._judge(redirect, caller.path(1), adds=True)
            case "linkat":
                # What is linked may itself be a symbolic link.
                return self._judge(change, caller.path(0)) or self._judge(redirect, caller.path(2))
            case "renameat" | "renameat2":
                source, target = caller.path(0), caller.path(2)
                is_exchange = name == "renameat2" and caller.arguments[4]
                check = change if caller.is_plain_file(0) and not is_exchange else redirect
                return self._judge_removal(check, source) or self._judge_removal(check, target)
            case "setgroups":
                # virtiofsd takes on the caller's group to create a file, which a jail cannot and need not do.
                return seccomp.PRETEND
            case "seccomp":
                # A process can have one listener. Told that there is no such thing, gVisor does without.
                return errno.EINVAL if caller.arguments[1] & seccomp.NEW_LISTENER else 0
            case _:
                # syncfs would flush the host's whole disk at each park. The guest then stops asking.
                return errno.ENOSYS


def _serve(listener: int, names: dict[int, str], server: str, warden: Warden) -> None:
    while True:
        call = seccomp.next_held(listener)
        try:
            is_server = server in os.readlink(f"/proc/{call.thread}/exe")
            refusal = warden.verdict(names[call.number], Caller(call, warden.root)) if is_server else 0
        except OSError as error:
            refusal = error.errno or errno.EPERM
        seccomp.release(listener, call, refusal)


def main(settings_json: str, *command: str) -> None:
    settings = json.loads(settings_json)
    server, numbers = settings["server"], settings["system_calls"]
    names = {number: name for name, number in numbers.items() if _ONLY_FOR.get(name, server) == server}
    listeners: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run_command() -> None:
        try:
            listeners.put(seccomp.hold_calls(numbers["seccomp"], names))
            os.waitpid(os.posix_spawnp(command[0], command, os.environ), 0)
        except OSError as error:
            os.write(2, f"{error}\n".encode())
        os._exit(0)

    threading.Thread(target=run_command, daemon=True).start()
    _serve(listeners.get(), names, server, Warden(settings))


if __name__ == "__main__":
    main(*sys.argv[1:])
