"""Linux's control groups freeze user processes and limit their memory."""

import asyncio
import contextlib
import mmap
import os
import re

from keyvm.guest import libc
from keyvm.guest.memory import available_mib
from keyvm.guest.process_groups import ROOT, USERS, CommandGroup, Supervisor, read, total_memory, write

# User processes cannot have this memory, so that the agent answers while they run out.
_RESERVED_BYTES = 48 << 20
# From this share of the limit, commands are slowed down so that more memory can arrive in time.
_SLOWED_FROM = 0.8


def _counter(path: str, name: bytes) -> int:
    words = read(path).split()
    return int(words[words.index(name) + 1])


class _Group(CommandGroup):
    def is_empty(self) -> bool:
        return not _counter(f"{self.path}/cgroup.events", b"populated")

    def kill_all(self) -> None:
        write(f"{self.path}/cgroup.kill", 1)


class KernelSupervisor(Supervisor):
    def __init__(self) -> None:
        super().__init__(_Group)
        # Without favordynmods, each move between groups waits out an RCU grace period.
        libc.mount("cgroup2", ROOT, "cgroup2", options="favordynmods")
        write(f"{ROOT}/cgroup.subtree_control", "+memory +pids")
        os.mkdir(USERS)
        write(f"{USERS}/memory.max", total_memory() - _RESERVED_BYTES)
        write(f"{USERS}/pids.max", int(read("/proc/sys/kernel/threads-max")) // 2)

    def count_memory_kills(self) -> int:
        return _counter(f"{USERS}/memory.events", b"oom_kill")

    def limit_memory(self, size_mib: int, may_grow: bool) -> None:
        limit = total_memory() - _RESERVED_BYTES
        write(f"{USERS}/memory.max", limit)
        write(f"{USERS}/memory.high", int(limit * _SLOWED_FROM) if may_grow else "max")
        if may_grow:
            # The kernel would refuse at once an allocation that is larger than what is plugged in now.
            write("/proc/sys/vm/overcommit_memory", 1)

    def expect_less_memory(self, by_mib: int) -> None:
        limit = total_memory() - _RESERVED_BYTES - (by_mib << 20)
        write(f"{USERS}/memory.high", int(max(limit, 0) * _SLOWED_FROM))

    def used_mib(self) -> int:
        # MemAvailable leaves out the free pages that each processor keeps at hand, up to an eighth of all.
        at_hand = sum(map(int, re.findall(rb"count: +(\d+)", read("/proc/zoneinfo")))) * mmap.PAGESIZE
        return (total_memory() + _RESERVED_BYTES - at_hand >> 20) - available_mib()

    def cpu_seconds(self) -> float:
        return _counter(f"{USERS}/cpu.stat", b"usage_usec") / 1e6

    def any_user_process(self) -> bool:
        return bool(_counter(f"{USERS}/cgroup.events", b"populated"))

    async def freeze(self) -> None:
        write(f"{USERS}/cgroup.freeze", 1)
        # A process stuck in the kernel freezes only when it comes back; do not wait for ever.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                while not _counter(f"{USERS}/cgroup.events", b"frozen"):
                    await asyncio.sleep(0.001)

    def thaw(self) -> None:
        write(f"{USERS}/cgroup.freeze", 0)
