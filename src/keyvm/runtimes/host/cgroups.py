"""Limits that the host's kernel enforces on a machine, where this user has been delegated a control group."""

import asyncio
import contextlib
import functools
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

CONTROLLERS = ("cpu", "memory", "pids")
_ROOT = Path("/sys/fs/cgroup")
_PERIOD = 100_000
# The runtime itself needs room for translated code, device buffers or a user-space kernel.
_SPARE_MIB = 512
_SPARE_CPUS = 0.25
_MAX_TASKS = 16384
_EMPTYING_SECONDS = 10


@dataclass(frozen=True)
class Limits:
    cpus: int
    memory_mib: int


@dataclass(frozen=True)
class Delegation:
    parent: Path
    controllers: tuple[str, ...] = ()
    # This says why some or all controllers are missing.
    problem: str | None = None
    can_be_delegated: bool = False


@functools.cache
def find_delegation() -> Delegation:
    """Find the group in which machines' groups can be made.

    They go beside the daemon's own, since they outlive it, and a group with processes cannot have children.
    """
    if not (_ROOT / "cgroup.controllers").exists():
        return Delegation(_ROOT, problem="the host does not use version 2 of control groups")
    own = _ROOT / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    parent = own if own == _ROOT else own.parent
    if not (os.access(parent, os.W_OK) and os.access(parent / "cgroup.procs", os.W_OK)):
        return Delegation(parent, problem=f"{parent} is not delegated to this user", can_be_delegated=True)
    for name in CONTROLLERS:
        with contextlib.suppress(OSError):
            (parent / "cgroup.subtree_control").write_text(f"+{name}")
    enabled = (parent / "cgroup.subtree_control").read_text().split()
    present = tuple(name for name in CONTROLLERS if name in enabled)
    return Delegation(parent, present, None if present == CONTROLLERS else f"{parent} lacks the controller")


def make_group(limits: Limits) -> Path | None:
    """Make a group with these limits, or return None if no controller is delegated."""
    delegation = find_delegation()
    if not delegation.controllers:
        return None
    group = delegation.parent / f"keyvm-{uuid.uuid4().hex}"
    group.mkdir()
    values = {
        "cpu": f"{round((limits.cpus + _SPARE_CPUS) * _PERIOD)} {_PERIOD}",
        "memory": str(limits.memory_mib + _SPARE_MIB << 20),
        "pids": str(_MAX_TASKS),
    }
    for name in delegation.controllers:
        (group / f"{name}.max").write_text(values[name])
    return group


def limit_memory(group: Path | None, mib: int) -> None:
    if group and (group / "memory.max").exists():
        (group / "memory.max").write_text(str(mib + _SPARE_MIB << 20))


def command_prefix(group: Path | None) -> list[str]:
    """Return what to put before a command so that it starts in the group."""
    return ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', str(group)] if group else []


def confine(pid: int, limits: Limits) -> None:
    """Move a process that something else has started into a new group."""
    if group := make_group(limits):
        (group / "cgroup.procs").write_text(str(pid))


def group_of(pid: int) -> Path | None:
    with contextlib.suppress(OSError):
        group = _ROOT / Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::/")[2].strip()
        return group if group.name.startswith("keyvm-") else None
    return None


async def remove_group(group: Path | None) -> None:
    """Remove a group once it is empty. A jail's outer process ends a moment after the program in it."""
    if group:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_EMPTYING_SECONDS):
                while "populated 1" in (group / "cgroup.events").read_text():
                    await asyncio.sleep(0.005)
            group.rmdir()
