"""Debian systems from Debian's own tool, which stand in for other people's images."""

import os

from keyvm.runtimes.host.programs import run_program
from keyvm.runtimes.images.bases import SUITE


async def bootstrap(build, packages, *options):
    """Return a tar file of a system with these packages."""
    archive = build.scratch / "tree.tar"
    keyring = "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg"
    command = ["mmdebstrap", "--mode=unshare", keyring, f"--include={','.join(packages)}", *options]
    mirror = filter(None, [os.environ.get("KEYVM_DEBIAN_MIRROR")])
    # The packages' scripts run the tree's own Python.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    # mmdebstrap works as another user, who cannot enter a private TMPDIR.
    env |= {"TMPDIR": "/var/tmp", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    await run_program([*command, SUITE, str(archive), *mirror], name="mmdebstrap", env=env)
    return archive
