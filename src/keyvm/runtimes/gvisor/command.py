"""runsc's command line, its container and the jail around both. Saved images depend on the mounts."""

import json
import os
import random
import shlex
from dataclasses import dataclass
from pathlib import Path

from keyvm.runtimes.contract import Blueprint, Shares
from keyvm.runtimes.gvisor.folder import GvisorFolder
from keyvm.runtimes.gvisor.paths import SHARES, STAND_INS
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.sharing.binds import ROOT_IN_JAIL, bind_shares

OPTIONS = [
    "--platform=systrap",
    "--directfs=true",
    # Its own overlay would keep the guest's files in one unlinked file, which a kill would lose.
    "--overlay2=none",
    # Otherwise it keeps a size, a mode and times of its own for each name of a file.
    "--file-access=shared",
]
_AGENT = "/run/keyvm/agent"
_CAPABILITIES = """CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_CHROOT SYS_PTRACE SYS_ADMIN
    SYS_NICE SYS_RESOURCE MKNOD LEASE AUDIT_WRITE SETFCAP"""
# This is the agent's address. runsc copies it from the jail, so a restore has it before any socket needs it.
_GUEST_ADDRESS = "198.18.0.1/0"


@dataclass(frozen=True)
class Launch:
    images: Path
    files: GvisorFolder
    blueprint: Blueprint
    runsc: Path
    base_tree: Path
    shares: Shares
    # This is the saved kernel to restore, or None for a boot.
    state: Path | None
    # A reader is a throwaway copy, whose changes to the disk go to memory.
    is_reader: bool


def _container(blueprint: Blueprint) -> dict[str, object]:
    def scratch(path: str, mode: str, share_of_memory: int) -> dict[str, object]:
        size = (blueprint.memory_mib << 20) // share_of_memory
        return {"destination": path, "type": "tmpfs", "options": [f"mode={mode}", f"size={size}"]}

    mounts = [
        # runsc would mount one here in any case. The agent removes it, unless it is too old to.
        scratch("/tmp", "1777", 2),
        scratch("/run", "755", 8),
        scratch("/dev/shm", "1777", 4),
        {"destination": _AGENT, "type": "bind", "source": "/agent", "options": ["ro"]},
    ]
    if blueprint.shares_folders:
        mounts.append({"destination": SHARES, "type": "bind", "source": ROOT_IN_JAIL, "options": ["rbind"]})
    python = [f"{_AGENT}/loader", "--library-path", f"{_AGENT}/lib", f"{_AGENT}/usr/bin/agent"]
    capabilities = [f"CAP_{name}" for name in _CAPABILITIES.split()]
    return {
        "ociVersion": "1.0.0",
        "root": {"path": "/guest"},
        "process": {
            "args": [*python, "-I", "-S", "-X", "utf8", "-m", "keyvm.guest", "gvisor"],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            # sudo takes time for each descriptor that it could have.
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 65536, "hard": 65536}],
        },
        "mounts": mounts,
        "linux": {"namespaces": [{"type": "network", "path": "/proc/1/ns/net"}]},
    }


def machine_jail(launch: Launch) -> list[str]:
    blueprint = launch.blueprint
    files = launch.files
    readable = {"/base": launch.base_tree, "/agent": launch.images / blueprint.boot, "/runsc": launch.runsc}
    if launch.state:
        readable["/image"] = files.image_folder
        readable[f"/image/{files.state.name}"] = launch.state
    disk = {"/disk": files.disk}
    jail = jail_command(
        launch.images / blueprint.tools,
        readable=readable | disk if launch.is_reader else readable,
        writable={} if launch.is_reader else disk,
        as_root=True,
    )
    # The kernel lets runsc mount /proc only while a whole one is in sight, and we cover a file in the first.
    jail += ["--proc", "/proc", "--proc", "/whole-proc", "--dir", "/guest", "--dir", "/state"]
    return jail + (bind_shares(launch.shares) if blueprint.shares_folders else [])


def machine_command(launch: Launch) -> list[str]:
    blueprint = launch.blueprint
    layers = "lowerdir=/base,upperdir=/disk/upper,workdir=/disk/work"
    if launch.is_reader:
        layers = "lowerdir=/disk/upper:/base,upperdir=/tmp/upper,workdir=/tmp/work"
    allowed = sorted(os.sched_getaffinity(0))
    cpus = random.sample(allowed, min(blueprint.cpus, len(allowed)))
    runsc = ["/runsc", "--root=/state", "--ignore-cgroups", "--net-raw", *OPTIONS]
    runsc += ["restore", "--image-path=/image"] if launch.state else ["run"]
    steps = [
        "mkdir -p /tmp/upper /tmp/work" if launch.is_reader else "mkdir -p /disk/work",
        # A boot has no use for the stand-ins of a save.
        ":" if launch.state else f"[ -L /disk/upper/dev ] || rm -rf /disk/upper{STAND_INS}",
        f"mount -t overlay -o {layers},userxattr overlay /guest",
        f"ip address add {_GUEST_ADDRESS} dev lo",
        # runsc takes a file in this folder for a sign of the host's network, but new kernels always show it.
        "mount -t tmpfs tmpfs /proc/sys/net/core",
        # runsc sizes the guest by this file and by the processors that it may use.
        f"echo 'MemTotal: {blueprint.memory_mib << 10} kB' >/tmp/meminfo",
        "mount --bind /tmp/meminfo /proc/meminfo",
        f"echo {shlex.quote(json.dumps(_container(blueprint)))} >/tmp/config.json",
        # The daemon has another uid, and must reach the control socket.
        "umask 0",
        f"exec taskset -c {','.join(map(str, cpus))} {shlex.join(runsc)} --bundle=/tmp machine",
    ]
    return ["busybox", "sh", "-ec", "\n".join(steps)]
