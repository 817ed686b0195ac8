"""Room that is kept beside the database, so that on a full disk it can still record a failure or a delete."""

import contextlib
import os
import shutil
from pathlib import Path

_BYTES = 4 << 20
_ROOM_BYTES = 16 * _BYTES


class Reserve:
    def __init__(self, database: Path) -> None:
        self._path = database.with_suffix(".reserve")
        self._is_kept = False

    def keep(self) -> None:
        with contextlib.suppress(OSError):
            if not self._is_kept and shutil.disk_usage(self._path.parent).free > _ROOM_BYTES:
                if not self._path.exists() or self._path.stat().st_size < _BYTES:
                    # Some file systems store no zeros.
                    self._path.write_bytes(os.urandom(_BYTES))
                self._is_kept = True

    def give_up(self) -> None:
        self._is_kept = False
        self._path.unlink(missing_ok=True)
