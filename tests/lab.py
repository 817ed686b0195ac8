"""The lab: a workspace whose emulated processor has a real /dev/kvm, with this checkout in it."""

import asyncio
import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Daemon, kill_and_wait
from mmdebstrap import bootstrap
from runtimes.images.systems import UNPACKED_PACKAGES

from keyvm.common.home import cache_folder
from keyvm.resources.templates.builtin import SOFTWARE
from keyvm.runtimes.host.architecture import this_architecture
from keyvm.runtimes.images.archives import write_docker_archive
from keyvm.runtimes.images.sources import PROGRAMS
from keyvm.runtimes.images.store import ImageStore, Recipe

ROOT = Path(__file__).parent.parent
_LOCK = ROOT / "requirements/dev.txt"
_PYTHON = "3.13"
_SYSTEM = [
    *("python3-venv", "python3-pip", "git", "kmod", "procps", "ca-certificates", "curl", "e2fsprogs"),
    *("bubblewrap", "uidmap", "skopeo", "libcap-ng0", "apparmor", "apparmor-profiles"),
]
# microsandbox builds in this image, and its sandboxes have no network in the lab.
_BASE_PACKAGES = [*SOFTWARE["minimal"].apt, *PROGRAMS]
_INSTALL = f"""
useradd --create-home --uid 1000 --shell /bin/bash user
python3 -m venv --without-pip /opt/venv
mv /opt/packages/* /opt/venv/lib/python{_PYTHON}/site-packages
echo /home/user/checkout/src >/opt/venv/lib/python{_PYTHON}/site-packages/keyvm.pth
python3 -m compileall -q /opt/venv
# pytest caches what it rewrites beside each plugin.
chown -R user: /opt/venv
"""
_PREPARE = """
set -e
mkdir -p /home/user/.cache/keyvm
cp -au --sparse=always /given/images /home/user/.cache/keyvm
chown -R user: /home/user/.cache
modprobe -a kvm_amd overlay
chown user /dev/kvm
# With one processor, polling only delays the wake that it waits for.
echo 0 >/sys/module/kvm/parameters/halt_poll_ns
# Memory that is given back to the host would soon be faulted in again.
rmmod virtio_balloon
chmod u+s /usr/bin/newuidmap /usr/bin/newgidmap
# As a service manager would delegate a control group.
echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
mkdir -p /sys/fs/cgroup/lab/tests
chown -R user /sys/fs/cgroup/lab
"""
_ENVIRONMENT = {
    "PATH": "/opt/venv/bin:/usr/bin:/bin",
    "HOME": "/home/user",
    "KEYVM_BASE_IMAGE": "docker-archive:/given/debian.tar",
    # A test's workspaces would otherwise hibernate while it waits for the next to start.
    "KEYVM_HIBERNATE_AFTER_SECONDS": "3600",
    # A kernel needs longer to boot here than the probe waits.
    "KEYVM_ACCELERATOR": "kvm",
    # With the default size, saving takes about as long here as microsandbox is willing to wait for it.
    "KEYVM_TEST_CAPS": '{"memory_mib": 512, "cpu_millis": 1000}',
    "KEYVM_TEST_PATIENCE": "5",
}


async def _make_system(build):
    """Built at the host's speed, since installing under emulation would take an hour."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as packages:
        Path(packages).chmod(0o755)
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-compile",
            "--only-binary=:all:",
            "--no-deps",
        ]
        subprocess.run([*pip, f"--python-version={_PYTHON}", f"--target={packages}", "-r", _LOCK], check=True)
        hooks = ['mkdir "$1/opt/packages"', f"sync-in {packages} /opt/packages"]
        hooks.append(f'chroot "$1" sh -ec {shlex.quote(_INSTALL)}')
        kernel = f"linux-image-cloud-{this_architecture().debian}"
        options = ["--variant=minbase", *(f"--customize-hook={hook}" for hook in hooks)]
        write_docker_archive(await bootstrap(build, [*_SYSTEM, kernel], *options), build.output / "lab.tar")


async def _make_base(build):
    """Stands in for Debian's public image. It has the template's packages already, to save the lab time."""
    layer = await bootstrap(build, _BASE_PACKAGES, "--variant=minbase")
    write_docker_archive(layer, build.output / "debian.tar")


class Lab:
    def __init__(self, daemon, scratch):
        shelf = ImageStore(scratch / "shelf", cache_folder())
        system = Recipe("lab", repr((_SYSTEM, _INSTALL, _LOCK.read_text())), _make_system)
        base = Recipe("lab-base", repr(_BASE_PACKAGES), _make_base)
        system, base = (asyncio.run(shelf.get(recipe, print)) for recipe in (system, base))
        # This daemon's own images spare the lab from building them. A mount never shows the cache itself.
        daemon.open("seed")
        given = scratch / "given"
        asyncio.run(ImageStore(given / "images", cache_folder()).get(UNPACKED_PACKAGES, print))
        subprocess.run(["cp", "-alf", daemon.home / "images", base / "debian.tar", given], check=True)
        mounts = {given: "/given", ROOT: "/checkout"}
        self.workspace = daemon.open(
            "lab",
            template=None,
            image=f"docker-archive:{system / 'lab.tar'}",
            # With two processors, nested guests now and then stall for good.
            caps={"memory_mib": 6144, "disk_gib": 60, "cpu_millis": 1000},
            idle_policy="never",
            egress={"mode": "registries"},
            mounts=[{"host_path": str(at), "guest_path": to, "read_only": True} for at, to in mounts.items()],
        )
        self.workspace.sh(_PREPARE, timeout_ms=600_000)

    def cut_power(self):
        """All that its kernel had not yet written is gone. Afterwards it has booted again."""
        kill_and_wait(*self.workspace.pids)
        self.workspace.wait_for(observed_state="suspended")
        assert not self.workspace.resume()["memory_restored"]
        self.workspace.sh(_PREPARE, timeout_ms=600_000)

    def run(self, script, until=None, **env):
        """As an ordinary user, in a fresh copy of the checkout. Prints its output, returns its exit code.

        With `until`, it returns the output as soon as that has this text, and the script goes on.
        """
        copy = (
            "mkdir -p ~/checkout; cd ~/checkout; cp -au /checkout/{src,tests,bench,docs,*.toml,*.md} .; sync"
        )
        variables = [f"{name}={value}" for name, value in (_ENVIRONMENT | env).items()]
        as_user = ["setpriv", "--reuid=user", "--regid=user", "--init-groups", "env", *variables]
        command = shlex.join([*as_user, "bash", "-c", f"{copy}\n{script}"])
        session = self.workspace.start(f"echo $$ >/sys/fs/cgroup/lab/tests/cgroup.procs; exec {command} 2>&1")
        output = b""
        while True:
            # While it runs nested guests, the emulator now and then drops its timer's interrupt, and sleeps
            # until any other comes. So the waiting is done here, and each question is such an interrupt.
            time.sleep(1)
            read = self.workspace.read_output(session, stdout_offset=len(output))
            print(read["stdout"]["data"].decode(errors="replace"), end="", flush=True)
            output += read["stdout"]["data"]
            if until and until.encode() in output:
                return output.decode()
            if read["session"]["state"] != "running" and len(output) >= read["session"]["stdout_size"]:
                return read["session"]["exit_code"]


@contextlib.contextmanager
def open_lab():
    with tempfile.TemporaryDirectory(prefix="keyvm-lab-", dir="/var/tmp") as scratch:
        daemon = Daemon(Path(scratch, "home"), KEYVM_RUNTIME="qemu", KEYVM_ACCELERATOR="tcg")
        try:
            yield Lab(daemon.start(), Path(scratch))
        finally:
            daemon.tear_down()
