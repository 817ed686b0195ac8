"""The check that the host's disk has room, which comes before anything large is written to it."""

import shutil
from pathlib import Path

from keyvm.workspaces import refusals

# A machine whose RAM file cannot grow is killed, so none starts on a disk that is nearly full.
_LEAST_FREE_BYTES = 256 << 20


def require_disk_space(folder: Path) -> None:
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise refusals.host_disk_full()
