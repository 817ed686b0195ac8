"""Naming the processes that a restore would cost, if the host deleted a file in a mount meanwhile."""

import contextlib
import os
import stat

from keyvm.guest.mounts import SHARES
from keyvm.guest.process_groups import read
from keyvm.protocol.held import files_to_copy
from keyvm.protocol.messages import Fields


def _files_used_by(pid: str, roots: tuple[str, ...]) -> dict[str, os.stat_result]:
    paths = set()
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            paths.add(os.readlink(f"/proc/{pid}/fd/{number}"))
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        paths |= {line[line.index("/") :].rstrip("\n") for line in maps if "/" in line}
    files = {}
    for path in paths:
        # A file that is deleted already is saved whole.
        with contextlib.suppress(OSError):
            if path.startswith(roots) and stat.S_ISREG((status := os.stat(path)).st_mode):
                files[path] = status
    return files


def too_large_to_copy(mount_roots: tuple[str, ...]) -> list[Fields]:
    """Return the files in use that are too large for the host to keep a copy of."""
    if not mount_roots:
        return []
    # A private folder in a mount is on the guest's own disk.
    device = os.stat(SHARES).st_dev
    uses = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            command = read(f"/proc/{pid}/comm").decode(errors="replace").strip()
            files = _files_used_by(pid, mount_roots).items()
            uses += [(int(pid), command, path, status) for path, status in files if status.st_dev == device]
    copied = files_to_copy({status.st_ino: status.st_size for *_, status in uses})
    return [
        {"pid": pid, "command": command, "path": os.fsencode(path).decode(errors="replace")}
        for pid, command, path, status in uses
        if status.st_ino not in copied
    ]
