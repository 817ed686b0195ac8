"""The mount guard's part in replaying the host's changes, which keyvm.protocol.replay describes."""

import errno
import fcntl
import os
import struct

from keyvm.protocol import replay
from keyvm.runtimes.sharing import host_files
from keyvm.runtimes.sharing.seccomp import PRETEND, Opened, Verdict

TIMES = struct.Struct("qqqq")


def is_replayed_write(times: bytes) -> bool:
    return TIMES.unpack(times)[2:] == divmod(replay.MODIFIED_NS, 10**9)


class Replays:
    """Each method takes a path of the host, and returns None unless the call has been announced."""

    def __init__(self, *, looks_up_first: bool) -> None:
        """A real kernel looks a name up before it deletes it, and would stop on finding nothing."""
        self._looks_up_first = looks_up_first
        self._created: str | None = None
        self._deleted: str | None = None

    @property
    def is_announced(self) -> bool:
        return bool(self._created or self._deleted)

    def announce(self, folder: str, target: str) -> Verdict:
        path = f"{folder}/{target[1:]}" if target[1:] and "/" not in target else None
        self._created = path if target[:1] == replay.CREATED else None
        self._deleted = path if target[:1] == replay.DELETED else None
        return errno.EALREADY

    def look_up(self, path: str) -> Verdict | None:
        if path == self._created:
            return errno.ENOENT
        if path == self._deleted and self._looks_up_first:
            return Opened(_placeholder())
        return None

    def create(self, path: str | None) -> Verdict | None:
        if not path or path != self._created:
            return None
        self._created = None
        return PRETEND

    def delete(self, path: str | None) -> Verdict | None:
        if not path or path != self._deleted:
            return None
        # The host may have made the file again meanwhile.
        return errno.EBUSY if host_files.exists(path) else PRETEND


def _placeholder() -> int:
    """Return an empty file that can never hold anything."""
    descriptor = os.memfd_create("deleted", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SEAL)
    return descriptor
