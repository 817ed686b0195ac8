"""User namespaces with the user's subordinate ids, which own the files of gVisor's guests and of builds."""

import asyncio
import contextlib
import json
import os
import subprocess
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.host.programs import bubblewrap, run_program
from keyvm.runtimes.host.requirements import SUBORDINATE_IDS, first_subordinate_ids

Owner = tuple[int, int]
Ranges = list[tuple[int, int, int]]


def _as_guest_sees(owner: int, own: int, first: int) -> Ranges:
    """Return an id map in which the guest's main user is the host's, so that mounted files belong to both."""
    below = min(owner, SUBORDINATE_IDS)
    ranges = [(0, first, below), (owner, own, 1), (below + 1, first + below + 1, SUBORDINATE_IDS - below - 1)]
    return [one for one in ranges if one[2] > 0]


def _all_of_them(own: int, first: int) -> Ranges:
    return [(0, own, 1), (1, first, SUBORDINATE_IDS)]


def _write_map(kind: str, pid: int, ranges: Ranges) -> None:
    if not os.getuid():
        try:
            Path(f"/proc/{pid}/{kind}_map").write_text("".join("{} {} {}\n".format(*one) for one in ranges))
        except PermissionError:
            raise MachineError("this root has no subordinate ids, as in a rootless container") from None
        return
    command = [f"new{kind}map", str(pid), *(str(number) for one in ranges for number in one)]
    if (result := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise MachineError(result.stderr.strip())


def _ranges_of(owner: Owner | None, index: int) -> Ranges:
    ids = (os.getuid(), os.getgid())[index], first_subordinate_ids()[index]
    return _as_guest_sees(owner[index], *ids) if owner else _all_of_them(*ids)


def _make_namespace(ranges: Callable[[int], Ranges]) -> int:
    """Return a descriptor of a new user namespace. Hosts that restrict those let bubblewrap make them."""
    command = [bubblewrap(), "--unshare-user", "--userns-block-fd", "0", "--info-fd", "1", "--", "true"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as holder:
        assert holder.stdout
        lines = b""
        while not lines.endswith(b"}\n"):
            if not (line := holder.stdout.readline()):
                raise MachineError("bubblewrap cannot make a user namespace")
            lines += line
        pid = json.loads(lines)["child-pid"]
        for index, kind in enumerate(("uid", "gid")):
            _write_map(kind, pid, ranges(index))
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)


def _entering(namespace: int) -> list[str]:
    return ["nsenter", f"--user=/proc/{os.getpid()}/fd/{namespace}"]


@contextlib.asynccontextmanager
async def as_owner_of_all_ids() -> AsyncIterator[list[str]]:
    """Yield a prefix that runs a command as a root who owns this user's files, and can give them away."""

    def ranges(index: int) -> Ranges:
        # Root keeps its ids. In a rootless container it has no others, and a range cannot span 0 and 1.
        return _ranges_of(None, index) if os.getuid() else [(0, 0, 1), (1, 1, SUBORDINATE_IDS - 1)]

    namespace = await asyncio.to_thread(_make_namespace, ranges)
    try:
        yield _entering(namespace)
    finally:
        os.close(namespace)


async def remove(*paths: Path) -> None:
    """Delete files and folders, whichever of the user's ids they have."""
    command = ["rm", "-rf", "--one-file-system", "--", *map(str, paths)]
    async with contextlib.AsyncExitStack() as stack:
        as_root = await stack.enter_async_context(as_owner_of_all_ids()) if os.getuid() else []
        await run_program([*as_root, *command], name="rm")


class Namespaces:
    def __init__(self) -> None:
        self._open: dict[Owner | None, int] = {}
        self._making = asyncio.Lock()

    async def as_root(self, owner: Owner | None) -> list[str]:
        """Return a prefix that runs a command as a guest's root. With no owner, it serves for any guest."""
        async with self._making:
            if owner not in self._open:
                self._open[owner] = await asyncio.to_thread(_make_namespace, partial(_ranges_of, owner))
        return _entering(self._open[owner])

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
