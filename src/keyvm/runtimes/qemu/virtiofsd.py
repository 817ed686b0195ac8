"""The virtiofsd of one machine. All its folders pass through one device."""

import os
import socket
from pathlib import Path

from keyvm.runtimes.contract import Shares
from keyvm.runtimes.host.jail import jail_command
from keyvm.runtimes.process import JailedProcess, connect, listen
from keyvm.runtimes.sharing.binds import ROOT_IN_JAIL, bind_shares, guard_command

_ALL_IDS = 2**32 - 1


def _stem(folder: Path) -> Path:
    return folder / "virtiofsd"


def _command(owner: tuple[int, int], listener: int) -> list[str]:
    command = ["/usr/libexec/virtiofsd", f"--fd={listener}", f"--shared-dir={ROOT_IN_JAIL}", "--sandbox=none"]
    command += ["--inode-file-handles=never", "--no-announce-submounts", "--log-level=error"]
    # A file that vanished while the machine was saved fails alone, not the whole restore.
    command += ["--migration-on-error=guest-error"]
    for kind, host, guest in (("uid", os.getuid(), owner[0]), ("gid", os.getgid(), owner[1])):
        command += [f"--translate-{kind}=squash-guest:0:{host}:{_ALL_IDS}"]
        command += [f"--translate-{kind}=squash-host:0:{guest}:{_ALL_IDS}"]
    return command


def start_server(
    tools: Path, folder: Path, shares: Shares, owner: tuple[int, int]
) -> tuple[JailedProcess, socket.socket]:
    """Start virtiofsd, and return it with the connection for QEMU. It exits when that closes."""
    jail = guard_command(shares, "virtiofsd", ROOT_IN_JAIL)
    jail += [*jail_command(tools), "--proc", "/proc", *bind_shares(shares)]
    address = _stem(folder).with_suffix(".socket")
    with listen(address) as listener:
        connection = connect(address)
        command = _command(owner, listener.fileno())
        return JailedProcess.start(_stem(folder), jail, command, [listener.fileno()]), connection


async def find_server(folder: Path) -> JailedProcess | None:
    return await JailedProcess.find(_stem(folder))
