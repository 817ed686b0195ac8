"""Host folders in a jail, as /shares/0, /shares/1 and on, and the guard around that jail."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from keyvm.runtimes.contract import Shares
from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.process import JailedProcess

ROOT_IN_JAIL = "/shares"
_RULES_IN_JAIL = "/rules"
# The system calls that a guard judges.
_ON_PATHS = "openat openat2 mkdirat mknodat unlinkat renameat renameat2 linkat symlinkat fchmod fchmodat"
_WRITES = "pwrite64 pwritev pwritev2 ftruncate copy_file_range"
_BESIDES = {"virtiofsd": "setgroups syncfs utimensat", "runsc": "fchownat"}


def bind_shares(shares: Shares) -> list[str]:
    """Return bubblewrap's options for the shared folders."""
    options = ["--tmpfs", ROOT_IN_JAIL]
    if digest := shares.digest_of_rules:
        options += ["--symlink", digest, _RULES_IN_JAIL]
    for number, share in enumerate(shares.folders):
        inside = f"{ROOT_IN_JAIL}/{number}"
        if share.is_present:
            options += ["--ro-bind" if share.read_only else "--bind", str(share.path), inside]
        else:
            options += ["--dir", inside]
    return [*options, "--remount-ro", ROOT_IN_JAIL]


def guard_settings(
    shares: Shares, server: str, root: str, owner: tuple[int, int] | None = None
) -> dict[str, Any]:
    """Return the guard's settings. `root` is where the server's descriptors show the folders to be."""
    folders = [
        {
            "path": str(share.path),
            "read_only": share.read_only or not share.is_present,
            "is_own": share.is_own,
            "full_mark": str(share.full_mark or ""),
            "guest_path": share.guest_path,
            "private": share.private,
            "protect": share.protect,
        }
        for share in shares.folders
    ]
    protects = any(share.protect and not share.read_only for share in shares.folders)
    return {
        "server": server,
        "root": root,
        "owner": owner,
        "system_calls": this_architecture().system_calls,
        "held_calls": f"{_ON_PATHS} {_BESIDES[server]} {_WRITES if protects else ''}".split(),
        "folders": folders,
        "hidden": shares.hidden,
        "state": str(shares.state or ""),
        "remarks": str(shares.remarks or ""),
    }


def guard_command(shares: Shares, server: str, root: str) -> list[str]:
    """Return the start of a command line that runs a jail under the guard."""
    settings = guard_settings(shares, server, root, None)
    return [sys.executable, "-B", "-P", "-m", "keyvm.runtimes.sharing.mount_guard", json.dumps(settings)]


def serves(process: JailedProcess, shares: Shares) -> bool:
    """Tell whether the jail still has these folders and rules. A bind mount follows a moved folder."""
    root = Path(f"/proc/{process.pid}/root{ROOT_IN_JAIL}")
    if len(os.listdir(root)) < len(shares.folders):
        return False
    rules = Path(f"/proc/{process.pid}/root{_RULES_IN_JAIL}")
    if shares.digest_of_rules != (os.readlink(rules) if rules.is_symlink() else ""):
        return False
    for number, share in enumerate(shares.folders):
        served = (root / str(number)).stat()
        if share.is_present:
            if not os.path.samestat(served, share.path.stat()):
                return False
        elif served.st_dev != root.stat().st_dev:
            return False
    return True
