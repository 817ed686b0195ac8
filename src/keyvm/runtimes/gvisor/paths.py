"""Where things are in a gVisor machine's jail and in its guest."""

from collections.abc import Sequence

CONTROL_IN_JAIL = "/state/runsc-machine.sock"
# These are the overlay that is the guest's root, and its two layers.
ROOT_IN_JAIL = "/guest"
BASE_IN_JAIL = "/base"
UPPER_IN_JAIL = "/disk/upper"
# The descriptors of gVisor's processes show this before a path of the guest.
ROOT_IN_GOFER = "/root"
# The remaining paths are in the guest.
SHARES = "/run/keyvm/shares"
# The guest's own /dev covers this folder.
STAND_INS = "/dev/held"


def on_host(path: str, shares: Sequence[str]) -> str:
    """Return the host's path for one below SHARES. It is empty if the machine has no such share now."""
    number, _, inside = path.removeprefix(SHARES + "/").partition("/")
    folder = shares[int(number)] if int(number) < len(shares) else ""
    return folder and f"{folder}/{inside}"
