"""Keeping hold of user processes: a control group for each command, inside one for them all."""

import abc
import contextlib
import itertools
import os
from collections.abc import Iterator

ROOT = "/sys/fs/cgroup"
USERS = f"{ROOT}/commands"


def write(path: str, value: int | str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class CommandGroup(abc.ABC):
    """A group holds all descendants of one command, whatever session or parent they move to."""

    def __init__(self, path: str) -> None:
        self.path = path
        os.mkdir(path)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Put the agent in the group for a block, so that a child is in it before it can fork."""
        write(f"{self.path}/cgroup.procs", os.getpid())
        try:
            yield
        finally:
            write(f"{ROOT}/cgroup.procs", os.getpid())

    def pids(self) -> list[int]:
        return [int(pid) for pid in read(f"{self.path}/cgroup.procs").split()]

    def signal_all(self, number: int) -> None:
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    @abc.abstractmethod
    def is_empty(self) -> bool: ...

    @abc.abstractmethod
    def kill_all(self) -> None: ...


class Supervisor(abc.ABC):
    """A supervisor owns the groups. Making one costs more than running `true`, so it reuses empty ones."""

    def __init__(self, kind: type[CommandGroup]) -> None:
        self.groups: list[CommandGroup] = []
        self._kind = kind
        self._released: list[CommandGroup] = []
        self._numbers = itertools.count()

    def take_group(self) -> CommandGroup:
        for group in reversed(self._released):
            if group.is_empty():
                self._released.remove(group)
                return group
        self.groups.append(self._kind(f"{USERS}/{next(self._numbers)}"))
        return self.groups[-1]

    def release_group(self, group: CommandGroup) -> None:
        self._released.append(group)

    @abc.abstractmethod
    def count_memory_kills(self) -> int: ...

    @abc.abstractmethod
    def limit_memory(self, size_mib: int, may_grow: bool) -> None:
        """Apply the machine's new size. If it `may_grow`, slow down commands near the limit."""

    @abc.abstractmethod
    def expect_less_memory(self, by_mib: int) -> None:
        """Slow down commands near the coming limit, until the next `limit_memory`."""

    @abc.abstractmethod
    def used_mib(self) -> int:
        """Return the memory that could not be freed."""

    @abc.abstractmethod
    def cpu_seconds(self) -> float:
        """Return a count of the user processes' CPU time, of which only the rises mean something."""

    @abc.abstractmethod
    def any_user_process(self) -> bool: ...

    @abc.abstractmethod
    async def freeze(self) -> None: ...

    @abc.abstractmethod
    def thaw(self) -> None: ...
