"""gVisor's control groups only count processes, so freezing and the memory limit are done by signal."""

import asyncio
import contextlib
import os
import signal
import time

from keyvm.guest import libc
from keyvm.guest.process_groups import ROOT, USERS, CommandGroup, Supervisor, read, total_memory, write

# This limit is for one command. Each task is a thread or a process on the host.
_MAX_TASKS = 4096
_RESERVED_BYTES = 48 << 20
_SMALLEST_VICTIM_BYTES = 16 << 20
_WATCH_SECONDS = 0.05
_LONGEST_WATCH_SECONDS = 0.5
# One processor cannot fill more memory than this in a second under gVisor.
_FILLED_PER_SECOND = 3 << 30
# Freed memory takes a moment to show.
_AFTER_KILL_SECONDS = 0.5
_FREEZE_SECONDS = 2


class _Group(CommandGroup):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        write(f"{path}/pids.max", _MAX_TASKS)

    def is_empty(self) -> bool:
        return not self.pids()

    def kill_all(self) -> None:
        killed: set[int] = set()
        while born := set(self.pids()) - killed:
            killed |= born
            self.signal_all(signal.SIGKILL)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _state_and_parent(pid: int) -> tuple[bytes, int]:
    try:
        fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        return fields[0], int(fields[1])
    except (OSError, IndexError):
        return b"Z", 0


def _resident_bytes(group: CommandGroup) -> int:
    pages = 0
    for pid in group.pids():
        with contextlib.suppress(OSError, IndexError):
            pages += int(read(f"/proc/{pid}/statm").split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def _used_bytes() -> int:
    return total_memory() - os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _unreclaimable_bytes() -> int:
    """Measure more exactly and slowly than `_used_bytes`, which counts all of every mapped file."""
    return 1024 * int(read("/proc/meminfo").partition(b"AnonPages:")[2].split()[0])


def _ticks(pid: int) -> int:
    """Return the CPU ticks of a process and of the children that it has waited for."""
    try:
        return sum(map(int, read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15]))
    except OSError:
        return 0


def _parents_first(parents: dict[int, int]) -> list[int]:
    def depth(pid: int) -> int:
        steps = 0
        while pid in parents and steps <= len(parents):
            pid = parents[pid]
            steps = steps + 1
        return steps

    return sorted(parents, key=depth)


class SignalSupervisor(Supervisor):
    def __init__(self) -> None:
        super().__init__(_Group)
        libc.mount("cgroup", ROOT, "cgroup", options="pids")
        os.mkdir(USERS)
        self._stopped: list[int] = []
        self._memory_kills = 0
        self._limit = total_memory() - _RESERVED_BYTES
        self._watch: asyncio.TimerHandle | None = None

    def take_group(self) -> CommandGroup:
        if not self._watch:
            self._watch = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._limit_memory)
        return super().take_group()

    def _limit_memory(self) -> None:
        """Kill the largest command if memory is full. A check slows commands, so they are spaced out."""
        room = self._limit - _used_bytes()
        if room < 0:
            room = self._limit - _unreclaimable_bytes()
        # The next check is when the room that is left could be full.
        delay = room / _FILLED_PER_SECOND / len(os.sched_getaffinity(0))
        delay = min(max(delay, _WATCH_SECONDS), _LONGEST_WATCH_SECONDS)
        if room < 0:
            largest = max(self.groups, key=_resident_bytes)
            if _resident_bytes(largest) > _SMALLEST_VICTIM_BYTES:
                self._memory_kills += 1
                largest.kill_all()
                delay = _AFTER_KILL_SECONDS
        self._watch = None
        if self.any_user_process():
            self._watch = asyncio.get_running_loop().call_later(delay, self._limit_memory)

    def count_memory_kills(self) -> int:
        return self._memory_kills

    def limit_memory(self, size_mib: int, may_grow: bool) -> None:
        self._limit = (size_mib << 20) - _RESERVED_BYTES

    def expect_less_memory(self, by_mib: int) -> None:
        """Memory is never elastic here."""

    def used_mib(self) -> int:
        return _used_bytes() >> 20

    def cpu_seconds(self) -> float:
        return sum(_ticks(pid) for group in self.groups for pid in group.pids()) / os.sysconf("SC_CLK_TCK")

    def any_user_process(self) -> bool:
        return any(group.pids() for group in reversed(self.groups))

    async def freeze(self) -> None:
        """Stop all user processes. Parents stop first and continue last, so no shell sees a job stop."""
        give_up_at = time.monotonic() + _FREEZE_SECONDS
        while time.monotonic() < give_up_at:
            found = {pid: _state_and_parent(pid) for group in self.groups for pid in group.pids()}
            running = {pid: parent for pid, (state, parent) in found.items() if state not in b"TtZX"}
            new = [pid for pid in _parents_first(running) if pid not in self._stopped]
            for pid in new:
                _signal(pid, signal.SIGSTOP)
            self._stopped += new
            if not running:
                return
            await asyncio.sleep(0.001)

    def thaw(self) -> None:
        """Continue the processes that `freeze` stopped. Those that the user had stopped stay stopped."""
        while self._stopped:
            _signal(self._stopped.pop(), signal.SIGCONT)
