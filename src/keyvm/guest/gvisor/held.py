"""gVisor saves an open file as its path, so that path must lead to it again at the restore."""

import contextlib
import os

from keyvm.guest.supervision import read
from keyvm.protocol.messages import Fields

_DELETED = " (deleted)"
# Files in memory are saved whole.
_IN_MEMORY = ("/tmp/", "/run/", "/dev/", "/proc/", "/memfd:", "/SYSV", "/[")


def _paths_used_by(pid: str) -> set[str]:
    paths = set()
    for name in ("../cwd", *os.listdir(f"/proc/{pid}/fd")):
        with contextlib.suppress(OSError):
            paths.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    with open(f"/proc/{pid}/maps", errors="replace") as maps:
        return paths | {line[line.index("/") :].rstrip("\n") for line in maps if "/" in line}


def at_risk(mount_roots: tuple[str, ...]) -> list[Fields]:
    """Lists the files in use that are deleted already, or that the host could delete."""
    held: list[Fields] = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            command = read(f"/proc/{pid}/comm").decode(errors="replace").strip()
            held += [
                {"pid": int(pid), "command": command, "path": path.removesuffix(_DELETED)}
                for path in sorted(_paths_used_by(pid))
                if path.startswith(mount_roots)
                or (path.startswith("/") and path.endswith(_DELETED) and not path.startswith(_IN_MEMORY))
            ]
    return held
