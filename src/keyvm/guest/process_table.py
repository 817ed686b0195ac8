"""Listing and signalling any process, and finding the files that processes write."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterator

from keyvm.guest.process_groups import read
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Fields, Message, RefusalError, Request

_KERNEL_THREAD = 0x00200000
_MAX_COMMAND_BYTES = 1024


def signal_named(text: str) -> int:
    name = text.upper()
    try:
        return (
            signal.Signals(int(name)) if name.isdigit() else signal.Signals["SIG" + name.removeprefix("SIG")]
        )
    except (KeyError, ValueError):
        raise RefusalError(
            "validation_failed", "invalid_signal", f"{name} is not a signal.", "Use a name such as SIGINT."
        ) from None


def _describe(pid: int) -> Fields | None:
    name, _, rest = read(f"/proc/{pid}/stat").partition(b"(")[2].rpartition(b")")
    status = rest.split()
    if int(status[6]) & _KERNEL_THREAD:
        return None
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        command = file.read(_MAX_COMMAND_BYTES).rstrip(b"\0").replace(b"\0", b" ")
    return {
        "pid": pid,
        "ppid": int(status[1]),
        "comm": name.decode(errors="replace"),
        "cmdline": command.decode(errors="replace"),
        "state": status[0].decode(),
        "rss_bytes": int(status[21]) * os.sysconf("SC_PAGE_SIZE"),
    }


def _list() -> list[Fields]:
    found = []
    for pid in sorted(map(int, filter(str.isdecimal, os.listdir("/proc")))):
        with contextlib.suppress(OSError, IndexError):
            if pid > 1 and (process := _describe(pid)):
                found.append(process)
    return found


def _user_pids() -> list[str]:
    return [pid for pid in os.listdir("/proc") if pid.isdecimal() and pid != "1"]


def open_for_writing() -> Iterator[tuple[int, str, os.stat_result]]:
    """Yield the pid, the path and the file's status for each descriptor that a process can write to."""
    for pid in _user_pids():
        with contextlib.suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{number}"
                with contextlib.suppress(OSError):
                    if (path := os.readlink(link)).startswith("/") and _is_writable(pid, number):
                        yield int(pid), path, os.stat(link)


def _is_writable(pid: str, number: str) -> bool:
    words = read(f"/proc/{pid}/fdinfo/{number}").split()
    return bool(int(words[words.index(b"flags:") + 1], 8) & os.O_ACCMODE)


def mapped_for_writing() -> Iterator[str]:
    """Yield the path of each file that a process can change through its memory."""
    for pid in _user_pids():
        with contextlib.suppress(OSError):
            for row in (line.split(maxsplit=5) for line in read(f"/proc/{pid}/maps").splitlines()):
                if row[1][1::2] == b"ws" and len(row) == 6:
                    yield os.fsdecode(row[5])


async def list_processes(_: object, __: Stream) -> Message:
    return Message({"data": await asyncio.to_thread(_list)})


async def signal_process(request: Request[methods.ProcessSignal], _: Stream) -> Message:
    pid = request.fields["pid"]
    number = signal_named(request.fields["signal"])
    try:
        # A thread of the agent has a number of its own, and its group is not a user's.
        if (group := os.getpgid(pid)) == os.getpgrp():
            raise ProcessLookupError
        (os.killpg if group == pid and not request.fields["only_leader"] else os.kill)(pid, number)
    except ProcessLookupError:
        raise RefusalError(
            "not_found", "process_not_found", f"There is no process {pid}.", "List the processes."
        ) from None
    return Message({})
