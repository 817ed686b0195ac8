"""Host folders in a jail, as /shares/0, /shares/1 and on, and the warden around that jail."""

import json
import os
import sys
from pathlib import Path

from keyvm.host.architecture import this_architecture
from keyvm.runtimes.contract import Shares
from keyvm.runtimes.process import JailedProcess

ROOT_IN_JAIL = "/shares"


def bind_shares(shares: Shares) -> list[str]:
    """Options for bubblewrap."""
    options = ["--tmpfs", ROOT_IN_JAIL]
    for number, share in enumerate(shares.folders):
        inside = f"{ROOT_IN_JAIL}/{number}"
        if share.is_present:
            options += ["--ro-bind" if share.read_only else "--bind", str(share.path), inside]
        else:
            options += ["--dir", inside]
    return [*options, "--remount-ro", ROOT_IN_JAIL]


def warden_command(shares: Shares, server: str, root: str, owner: tuple[int, int] | None = None) -> list[str]:
    """What to put before the jail. `root` is where the server's descriptors show the folders to be."""
    settings = {
        "server": server,
        "root": root,
        "owner": owner,
        "system_calls": this_architecture().system_calls,
        "folders": [str(share.path) for share in shares.folders],
        "own": {at: str(one.full_mark or "") for at, one in enumerate(shares.folders) if one.is_own},
        "hidden": shares.hidden,
        "protected": shares.protected,
        "git_roots": shares.git_roots,
    }
    return [sys.executable, "-B", "-P", "-m", "keyvm.runtimes.sharing.warden", json.dumps(settings)]


def serves(process: JailedProcess, shares: Shares) -> bool:
    """A bind mount follows a folder that is moved or deleted, not its path."""
    root = Path(f"/proc/{process.pid}/root{ROOT_IN_JAIL}")
    if len(os.listdir(root)) < len(shares.folders):
        return False
    for number, share in enumerate(shares.folders):
        served = (root / str(number)).stat()
        if share.is_present:
            if not os.path.samestat(served, share.path.stat()):
                return False
        elif served.st_dev != root.stat().st_dev:
            return False
    return True
