"""Starts a jailed file server and holds each of its calls on a path to the rules.

Usage: mount_guard SETTINGS_JSON COMMAND... The guest chooses the server's requests but does not run its code.
virtiofsd serves one at a time, and gVisor renames only while nothing else uses a name, so a name cannot
change between the verdict and the call. Were the guard to die, every held call would fail.
"""

import contextlib
import errno
import json
import os
import queue
import stat
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from keyvm.protocol.replay import ANNOUNCEMENT
from keyvm.runtimes.sharing import host_files, seccomp
from keyvm.runtimes.sharing.caller import Caller
from keyvm.runtimes.sharing.host_files import Creator
from keyvm.runtimes.sharing.refusals import RefusedError
from keyvm.runtimes.sharing.remarks import Remarks
from keyvm.runtimes.sharing.replays import TIMES, Replays, is_replayed_write
from keyvm.runtimes.sharing.rules import Rules
from keyvm.runtimes.sharing.seccomp import PRETEND, Returned, Verdict

if TYPE_CHECKING:
    from keyvm.runtimes.sharing.protection import Protection

_CHANGING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_RESOLVE_IN_ROOT = 0x10
_WRITE_AT_THE_END = 0x10
_NO_REPLACE = 1
# The kernel adds this to the path of a file that has been deleted or replaced.
_DELETED = " (deleted)"
# A guest of virtiofsd trusts what it knows of a file for a second. gVisor looks again each time.
_CACHE_SECONDS = {"virtiofsd": 1.05, "runsc": 0}


class MountGuard:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.root: str = settings["root"]
        self._owner = settings["owner"]
        self._folders = {str(number): folder for number, folder in enumerate(settings["folders"])}
        folders = settings["folders"]
        private = [f"{folder['path']}/{name}" for folder in folders for name in folder["private"]]
        self._rules = Rules(settings["hidden"], private)
        creator = Creator(self._owner)
        self._remarks = Remarks(settings["remarks"], creator)
        self._replays = Replays(looks_up_first=settings["server"] == "virtiofsd")
        self._protection: Protection | None = None
        if protected := {folder["guest_path"]: folder["path"] for folder in folders if folder["protect"]}:
            # A machine with volumes alone starts sooner without it.
            from keyvm.runtimes.sharing import protection

            cache_seconds = _CACHE_SECONDS[settings["server"]]
            self._protection = protection.Protection(
                protected, self._rules.hidden, settings["state"], creator, self._remarks.add, cache_seconds
            )

    def _on_host(self, path: str, *, changes: bool = True, adds: bool = False) -> str | None:
        """Return the host's path for one in the jail, or None if no rule applies to it."""
        if not path.startswith(self.root + "/"):
            return None
        number, slash, inside = path.removeprefix(self.root + "/").partition("/")
        if not (folder := self._folders.get(number)):
            return None
        if changes and folder["read_only"]:
            # The guard performs some calls itself, where the jail's read-only mount would not stop them.
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        if folder["is_own"]:
            if adds and folder["full_mark"] and os.path.exists(folder["full_mark"]):
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
            return None
        return f"{folder['path'].rstrip('/')}{slash}{inside}"

    @contextlib.contextmanager
    def _explained(self, *paths: str) -> Iterator[None]:
        try:
            yield
        except RefusedError as refusal:
            self._remarks.add_refusal(refusal.remark)
            for path in paths if self._protection else ():
                assert self._protection
                self._protection.note_refusal(path)
            raise

    def _change(
        self, path: str | None, judge: Callable[["Protection", str], Verdict], *, redirects: bool = False
    ) -> Verdict:
        if not path:
            return 0
        with self._explained(path):
            (self._rules.check_redirect if redirects else self._rules.check_change)(path)
            return judge(self._protection, path) if self._protection else 0

    def _without_mark(self, path: str, descriptor: str | None) -> str:
        """Return the path that an open file had. A name may also really end as the kernel's mark does."""
        if not descriptor or not path.endswith(_DELETED):
            return path
        status = os.stat(descriptor)
        named = (on_host := self._on_host(path, changes=False)) and host_files.status(on_host)
        return path if named and os.path.samestat(named, status) else path.removesuffix(_DELETED)

    def _named(self, caller: Caller, *, changes: bool = True) -> str:
        path = caller.path(0)
        is_deleted = changes and caller.reopened and path.endswith(_DELETED)
        if is_deleted and self._protection and self._protection.was_replaced(os.stat(caller.reopened or "")):
            # The change would be lost. The guest's kernel answers this by looking the name up again.
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return self._without_mark(path, caller.reopened)

    def _of_descriptor(self, caller: Caller) -> str | None:
        descriptor = caller.descriptor(0)
        return self._on_host(self._without_mark(os.readlink(descriptor), descriptor))

    def _open(self, caller: Caller, flags: int, mode: int) -> Verdict:
        changes = bool(flags & _CHANGING) and not flags & os.O_PATH
        in_jail = self._named(caller, changes=changes)
        if changes:
            opener = partial(caller.open, in_jail)
            path = self._on_host(in_jail, adds=True)
            return self._change(path, lambda protection, path: protection.open(path, flags, mode, opener))
        if path := self._on_host(in_jail, changes=False):
            if self._protection and self._protection.is_masked(path):
                return errno.ENOENT
            if not flags & os.O_PATH:
                self._rules.check_read(path)
            elif verdict := self._replays.look_up(path):
                return verdict
        return 0

    def _write(self, name: str, caller: Caller) -> Verdict:
        """Perform a write to a guarded file, which is one that comes through a read-only descriptor."""
        if caller.can_write(0) or not (path := self._of_descriptor(caller)):
            return 0
        arguments = caller.arguments
        offset: int | None = arguments[3]
        if name == "ftruncate":
            data = b""
            offset = arguments[1]
        else:
            data = caller.read(1, arguments[2]) if name == "pwrite64" else caller.read_vectors(1)
            offset = None if name == "pwritev2" and arguments[5] & _WRITE_AT_THE_END else offset

        def perform(protection: "Protection", path: str) -> Verdict:
            protection.write(path, offset, data, ends=name == "ftruncate")
            return Returned(len(data))

        return self._change(path, perform)

    def _removable(self, path: str) -> str | None:
        """Return the host's path, and keep the folders above the shared ones, since the rules go by path."""
        if (self.root + "/").startswith(path + "/"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return self._on_host(path)

    def _rename(self, caller: Caller, flags: int) -> Verdict:
        source = self._removable(caller.path(0))
        target = self._removable(caller.path(2))
        if not source or not target:
            # The kernel refuses to move anything from one mount to another.
            return 0
        is_plain = stat.S_ISREG(caller.status(0).st_mode) and not flags & ~_NO_REPLACE
        with self._explained(source, target):
            for path in (source, target):
                (self._rules.check_change if is_plain else self._rules.check_redirect)(path)
            return self._protection.rename(source, target, flags) if self._protection else 0

    def _link(self, caller: Caller) -> Verdict:
        if not (source := self._on_host(self._named(caller))):
            return 0
        with self._explained():
            self._rules.check_change(source)
        # What is linked may itself be a symbolic link.
        is_plain = stat.S_ISREG(caller.status(0).st_mode)
        return self._change(
            self._on_host(caller.path(2)),
            lambda protection, path: protection.make_hard_link(source, path, is_plain),
            redirects=True,
        )

    def _chown(self, caller: Caller) -> Verdict:
        """Give a new file to the host's user, where gVisor would give it to its creator."""
        if not caller.path(0).startswith(self.root + "/"):
            return 0
        if os.stat(caller.descriptor(0)).st_uid == os.getuid() != self._owner[0]:
            os.chown(caller.descriptor(0), *self._owner)
        return PRETEND

    def verdict(self, name: str, caller: Caller) -> Verdict:
        """Judge a call. An OSError's number is the call's result."""
        try:
            return self._verdict(name, caller)
        except OSError:
            raise
        except Exception as error:
            # A fault in one rule must not take all of a machine's folders away.
            traceback.print_exc()
            raise OSError(errno.EIO, os.strerror(errno.EIO)) from error

    def _replayed(self, name: str, caller: Caller) -> Verdict | None:
        """Answer a call that only raises an event in the guest. These work in read-only mounts too."""
        match name:
            case "utimensat":
                return PRETEND if caller.arguments[2] and is_replayed_write(caller.read(2, TIMES.size)) else 0
            case "symlinkat" if caller.name(2) == ANNOUNCEMENT:
                path = self._on_host(caller.path(1), changes=False)
                return self._replays.announce(os.path.dirname(path), caller.name(0)) if path else None
            case "mkdirat" | "mknodat" if self._replays.is_announced:
                return self._replays.create(self._on_host(caller.path(0), changes=False))
            case "unlinkat" if self._replays.is_announced:
                return self._replays.delete(self._on_host(caller.path(0), changes=False))
        return None

    def _verdict(self, name: str, caller: Caller) -> Verdict:
        if (verdict := self._replayed(name, caller)) is not None:
            return verdict
        arguments = caller.arguments
        match name:
            case "openat":
                return self._open(caller, arguments[2] & 0xFFFFFFFF, arguments[3])
            case "openat2":
                flags, mode, resolve = struct.unpack("QQQ", caller.read(2, 24))
                if flags & os.O_PATH and resolve & _RESOLVE_IN_ROOT and "/" in caller.name(1):
                    return 0
                return self._open(caller, flags, mode)
            case "pwrite64" | "pwritev" | "pwritev2" | "ftruncate":
                return self._write(name, caller)
            case "copy_file_range":
                # The guest then copies by reading and writing.
                return 0 if caller.can_write(2) else errno.EOPNOTSUPP
            case "mkdirat":
                path = self._on_host(caller.path(0), adds=True)
                return self._change(path, lambda protection, path: protection.make_folder(path))
            case "mknodat":
                path = self._on_host(caller.path(0), adds=True)
                return self._change(path, lambda protection, path: protection.make_node(path))
            case "unlinkat":
                return self._change(
                    self._removable(caller.path(0)), lambda protection, path: protection.remove(path)
                )
            case "fchmod" | "fchmodat":
                path = self._of_descriptor(caller) if name == "fchmod" else self._on_host(self._named(caller))
                mode = arguments[1 if name == "fchmod" else 2] & 0o7777
                return self._change(path, lambda protection, path: protection.set_mode(path, mode))
            case "fchownat":
                return self._chown(caller)
            case "symlinkat":
                return self._change(
                    self._on_host(caller.path(1), adds=True),
                    lambda protection, path: protection.make_link(path, caller.name(0)),
                    redirects=True,
                )
            case "linkat":
                return self._link(caller)
            case "renameat" | "renameat2":
                return self._rename(caller, arguments[4] & 0xFFFFFFFF if name == "renameat2" else 0)
            case "setgroups":
                # virtiofsd takes on the caller's group to create a file, which a jail cannot and need not do.
                return PRETEND
            case _:
                # syncfs would flush the host's whole disk at each park. The guest then stops asking.
                return errno.ENOSYS


def _serve(listener: int, names: dict[int, str], server: str, guard: MountGuard) -> None:
    while True:
        call = seccomp.next_held(listener)
        try:
            is_server = server in os.readlink(f"/proc/{call.thread}/exe")
            verdict = guard.verdict(names[call.number], Caller(call, guard.root)) if is_server else 0
        except OSError as error:
            verdict = error.errno or errno.EPERM
        seccomp.release(listener, call, verdict)


def main(settings_json: str, *command: str) -> None:
    settings = json.loads(settings_json)
    numbers = settings["system_calls"]
    names = {numbers[name]: name for name in settings["held_calls"]}
    listeners: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run_command() -> None:
        try:
            listeners.put(seccomp.hold_calls(numbers["seccomp"], names))
            os.waitpid(os.posix_spawnp(command[0], command, os.environ), 0)
        except OSError as error:
            os.write(2, f"{error}\n".encode())
        os._exit(0)

    threading.Thread(target=run_command, daemon=True).start()
    _serve(listeners.get(), names, settings["server"], MountGuard(settings))


if __name__ == "__main__":
    main(*sys.argv[1:])
