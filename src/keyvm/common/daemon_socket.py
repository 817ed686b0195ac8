"""The Unix socket in the home, which only its user can reach and no other program can take over."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from keyvm.common.home import Home

# macOS has the lowest limit on the length of a socket's address.
_MAX_ADDRESS_BYTES = 103


def socket_path(home: Home) -> Path:
    return home.root / "daemon.sock"


@contextlib.contextmanager
def socket_address(home: Home) -> Iterator[str]:
    """Yield a path to the socket that is short enough for an address, however deep the home is."""
    path = socket_path(home)
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
    elif sys.platform == "linux":
        folder = os.open(home.root, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{path.name}"
        finally:
            os.close(folder)
    else:
        with tempfile.TemporaryDirectory(prefix="keyvm-", dir="/tmp") as private:
            Path(private, "home").symlink_to(home.root)
            yield f"{private}/home/{path.name}"
