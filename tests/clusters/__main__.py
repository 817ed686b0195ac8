"""`python -m clusters ARGS` runs `python ARGS` as root of namespaces that reach no other network."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from namespaces import settle_in, unshare

from clusters.servers import BRIDGE, FRONT, SCRATCH, ip

if SCRATCH not in os.environ:
    sys.exit(
        subprocess.run(
            [*unshare(), sys.executable, "-m", "clusters", *sys.argv[1:]], env=os.environ | {SCRATCH: ""}
        ).returncode
    )

with tempfile.TemporaryDirectory(prefix="keyvm-cluster-", dir="/var/tmp") as scratch:
    settle_in(Path(scratch))
    ip("link", "add", BRIDGE, "type", "bridge")
    ip("address", "add", f"{FRONT}/24", "dev", BRIDGE)
    ip("link", "set", BRIDGE, "address", "02:00:00:00:00:01", "up")
    ended = subprocess.run([sys.executable, *sys.argv[1:]], env=os.environ | {SCRATCH: scratch})
sys.exit(ended.returncode)
