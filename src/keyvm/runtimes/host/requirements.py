"""What keyvm needs from this computer, and how to get each piece."""

import os
import pwd
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from keyvm.common.errors import KeyvmError
from keyvm.runtimes.host import apparmor
from keyvm.runtimes.host.findings import Finding
from keyvm.runtimes.host.programs import bubblewrap

# Each package manager has a command that installs, and a package that has newuidmap.
_PACKAGE_MANAGERS = {
    "apt-get": (
        "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends",
        "uidmap",
    ),
    "dnf": ("dnf install -y", "shadow-utils"),
    "pacman": ("pacman -S --needed --noconfirm", "shadow"),
    "zypper": ("zypper --non-interactive install", "shadow"),
}
SUBORDINATE_IDS = 65536
# Root needs no range of its own. This one is above those that useradd and systemd hand out.
_ROOTS_FIRST_ID = 0x7F000000
_CONTAINER_OPTIONS = (
    "A Docker container needs --security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined, and a volume for KEYVM_HOME."
)


def _check_needs(user: str | None) -> list[Finding]:
    findings = [check_packages(), check_subordinate_ids(user or pwd.getpwuid(os.getuid()).pw_name)]
    return [*findings, check_user_namespaces()] if shutil.which("bwrap") else findings


def check_host(user: str | None = None) -> list[Finding]:
    has_profile = apparmor.is_installed() and shutil.which("bwrap")
    return [*([apparmor.check_profile()] if has_profile else []), *_check_needs(user)]


def require_host() -> None:
    for finding in _check_needs(None):
        if finding.problem:
            raise KeyvmError(
                "dependency_unavailable", finding.problem, reason="setup_needed", hint="Run `keyvm setup`."
            )


def check_packages() -> Finding:
    found = (one for name, one in _PACKAGE_MANAGERS.items() if shutil.which(name))
    install, with_newuidmap = next(found, ("", "newuidmap"))
    packages = {"bwrap": "bubblewrap", "newuidmap": with_newuidmap, "nsenter": "util-linux"}
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        problem = f"Not installed: {', '.join(missing)}."
        if not install:
            return Finding("Packages", f"{problem} Install them with this system's package manager.")
        return Finding("Packages", problem, f"{install} {' '.join(missing)}")
    return Finding("Packages")


def check_subordinate_ids(user: str, etc: Path = Path("/etc")) -> Finding:
    """Check for the ids that own the files of guests and builds, so that keyvm need not be root."""
    uid = pwd.getpwnam(user).pw_uid
    tables = [_id_ranges(etc / name) for name in ("subuid", "subgid")]
    if uid == 0 or all(
        any(owner in (user, str(uid)) and count >= SUBORDINATE_IDS for owner, _, count in table)
        for table in tables
    ):
        return Finding("Subordinate ids")
    first = max([100_000, *(start + count for table in tables for _, start, count in table)])
    ids = f"{first}-{first + SUBORDINATE_IDS - 1}"
    fix = f"usermod --add-subuids {ids} --add-subgids {ids} {shlex.quote(user)}"
    return Finding("Subordinate ids", f"{user} has no range in /etc/subuid and /etc/subgid.", fix)


def first_subordinate_ids() -> tuple[int, int]:
    """Return the first uid and the first gid of this user's subordinate ranges."""
    names = (str(os.getuid()), pwd.getpwuid(os.getuid()).pw_name)

    def first(table: str) -> int:
        ranges = _id_ranges(Path(table))
        starts = (start for owner, start, count in ranges if owner in names and count >= SUBORDINATE_IDS)
        return next(starts, _ROOTS_FIRST_ID)

    return first("/etc/subuid"), first("/etc/subgid")


def _id_ranges(path: Path) -> list[tuple[str, int, int]]:
    rows = (line.strip().split(":") for line in _read(path).splitlines())
    return [
        (row[0], int(row[1]), int(row[2])) for row in rows if len(row) == 3 and "".join(row[1:]).isdecimal()
    ]


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""


def check_user_namespaces() -> Finding:
    trial = [bubblewrap(), "--unshare-all", "--unshare-user", "--ro-bind", "/", "/", "--dev", "/dev"]
    # Every runtime mounts a /proc of its own, which the kernel refuses while parts of ours are covered.
    trial += ["--proc", "/proc"]
    # gVisor uses capabilities inside its jail, which a profile may deny though the jail itself is allowed.
    trial += ["--uid", "0", "--cap-add", "ALL", sys.executable, "-I", "-S", "-c", "import os; os.chroot('/')"]
    result = subprocess.run(trial, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    return (
        explain_blocked_namespaces(result.stderr.strip()) if result.returncode else Finding("User namespaces")
    )


def explain_blocked_namespaces(complaint: str, sysctl: Path = Path("/proc/sys")) -> Finding:
    subject = "User namespaces"
    if "mount proc" in complaint:
        return Finding(subject, f"Parts of /proc are covered, as in a container. {_CONTAINER_OPTIONS}")
    if (
        "PermissionError" in complaint
        or _read(sysctl / "kernel/apparmor_restrict_unprivileged_userns") == "1"
    ):
        problem = "AppArmor does not let programs in bubblewrap's user namespaces use capabilities."
        return Finding(subject, problem, apparmor.INSTALL, automatic=False)
    for setting, value in (("kernel.unprivileged_userns_clone", 1), ("user.max_user_namespaces", 15000)):
        if _read(sysctl / setting.replace(".", "/")) == "0":
            return Finding(subject, f"{setting} is 0.", f"sysctl -w {setting}={value}", automatic=False)
    return Finding(subject, f"bubblewrap cannot make a jail ({complaint}). {_CONTAINER_OPTIONS}")


def check_kvm(device: Path = Path("/dev/kvm")) -> Finding:
    try:
        os.close(os.open(device, os.O_RDWR))
    except PermissionError:
        user = shlex.quote(pwd.getpwuid(os.getuid()).pw_name)
        fix = f"usermod -aG kvm {user}"
        if not device.stat().st_mode & 0o020:
            fix = f"groupadd -f -r kvm && chgrp kvm {device} && chmod 660 {device} && {fix}"
        return Finding("KVM", f"This user has no access to {device}.", fix, automatic=False)
    except OSError:
        return Finding("KVM", f"There is no {device}: virtualization is off in the firmware or the outer VM.")
    return Finding("KVM")
