"""A command's whole output in a file, for a caller that shows only its start and its end."""

import contextlib
import os

_FOLDER = "/var/log/keyvm"
_MAX_FILE_BYTES = 256 << 20
_MAX_FILES = 100
_MAX_TOTAL_BYTES = 512 << 20


class OutputFile:
    """The file is made once the output is longer than `threshold`. It is never held open."""

    def __init__(self, session_id: str, threshold: int) -> None:
        self.path = f"{_FOLDER}/{session_id}.log"
        self.size = 0
        self._threshold = threshold
        self._unwritten = bytearray()
        self._has_stopped = False

    def append(self, data: bytes) -> None:
        if self._has_stopped:
            return
        self._unwritten += data
        if self.size or len(self._unwritten) > self._threshold:
            try:
                self._write(self._unwritten[: _MAX_FILE_BYTES - self.size])
            except OSError:
                # The disk is full, or the user has deleted the file. Going on would leave a gap in it.
                self._has_stopped = True
            self._unwritten.clear()

    def _write(self, data: bytearray) -> None:
        if not self.size:
            os.makedirs(_FOLDER, exist_ok=True)
            _delete_oldest()
        with open(self.path, "r+b" if self.size else "wb") as file:
            file.seek(self.size)
            file.write(data)
        self.size += len(data)
        self._has_stopped = self.size == _MAX_FILE_BYTES


def _delete_oldest() -> None:
    files = sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(_FOLDER))
    total = 0
    for count, (_, size, path) in enumerate(reversed(files), 1):
        total += size
        if count >= _MAX_FILES or total > _MAX_TOTAL_BYTES:
            with contextlib.suppress(OSError):
                os.unlink(path)
