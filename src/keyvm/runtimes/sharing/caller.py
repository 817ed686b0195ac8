"""The arguments of a file server's held call, read from its process."""

import os
import stat
import struct

from keyvm.runtimes.sharing import seccomp

_AT_FDCWD = -100
_NAME_BYTES = 4096
_USUAL_NAME_BYTES = 256
_VECTOR = struct.Struct("QQ")


class Caller:
    def __init__(self, call: seccomp.Held, root: str, memory: int | None = None) -> None:
        """`root` is where the server's descriptors show the shared folders to be.

        `memory` is the server's memory, if that is open already. Opening it is a third of a verdict's cost.
        """
        self._open_memory = memory
        self.arguments = call.arguments
        self._process = f"/proc/{call.thread}"
        self._root = root
        # The server's own descriptor of the file that `path` last named, if the call reopens that.
        self.reopened: str | None = None

    def _read_at(self, address: int, size: int) -> bytes:
        if self._open_memory is not None:
            return os.pread(self._open_memory, size, address)
        memory = os.open(f"{self._process}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def read(self, index: int, size: int) -> bytes:
        return self._read_at(self.arguments[index], size)

    def read_vectors(self, index: int) -> bytes:
        """Return the data of the array at `index`, whose length is the next argument."""
        vectors = _VECTOR.iter_unpack(self.read(index, _VECTOR.size * self.arguments[index + 1]))
        return b"".join(self._read_at(address, size) for address, size in vectors)

    def descriptor(self, index: int) -> str:
        """Return a path by which the guard can reach the descriptor at `index`."""
        (number,) = struct.unpack("i", struct.pack("I", self.arguments[index] & 0xFFFFFFFF))
        return f"{self._process}/cwd" if number == _AT_FDCWD else f"{self._process}/fd/{number}"

    def can_write(self, index: int) -> bool:
        """Tell whether the descriptor is writable, which the mode of its link in /proc shows."""
        return bool(os.lstat(self.descriptor(index)).st_mode & stat.S_IWUSR)

    def name(self, index: int) -> str:
        name, end, _ = self.read(index, _USUAL_NAME_BYTES).partition(b"\0")
        return os.fsdecode(name if end else self.read(index, _NAME_BYTES + 1).partition(b"\0")[0])

    def path(self, index: int) -> str:
        """Return what the folder descriptor at `index` and the name after it mean, inside the jail."""
        folder = os.readlink(self.descriptor(index))
        name = self.name(index + 1)
        if name.isdecimal() and folder.startswith("/proc/"):
            # That is how both servers reopen a file that they have looked up.
            self.reopened = f"{self._process}/fd/{name}"
            return os.readlink(self.reopened)
        if folder.startswith(self._root) and ("/" in name or name == ".."):
            raise PermissionError("only a hostile guest kernel sends such a name")
        return os.path.join(folder, name) if name not in ("", ".") else folder

    def status(self, index: int) -> os.stat_result:
        """Return the status of the file that `path` has just named."""
        if self.reopened:
            return os.stat(self.reopened)
        return os.lstat(f"{self.descriptor(index)}/{self.name(index + 1)}")

    def open(self, path: str, flags: int) -> int:
        """Open the path of an `openat` through the server's own mount, as its descriptors all are."""
        place = f"{self._process}/root{path}" if self.reopened else f"{self.descriptor(0)}/{self.name(1)}"
        return os.open(place, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
