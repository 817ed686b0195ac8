"""Sending a folder, or the files that match patterns, as a plain tar archive."""

import asyncio
import errno
import glob
import os
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from keyvm.guest.layers.channel import Channel
from keyvm.protocol.layers import CHUNK_BYTES
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, RefusalError, send
from keyvm.protocol.paths import as_text

_NO_FILES = ("/proc", "/sys", "/dev", "/run/keyvm")


def _walk(path: str, name: str) -> Iterator[tuple[str, str]]:
    """Yield each path with its name in the archive, folders first. Only the top may be reached by a link."""
    pending = [(os.path.realpath(path), name)]
    while pending:
        yield (found := pending.pop())
        if os.path.isdir(found[0]) and not os.path.islink(found[0]) and found[0] not in _NO_FILES:
            names = sorted(os.listdir(found[0]), reverse=True)
            pending += ((os.path.join(found[0], one), f"{found[1]}/{one}") for one in names)


def _write(channel: Channel, tops: list[tuple[str, str]]) -> None:
    with tarfile.open(fileobj=cast(IO[bytes], channel), mode="w|", bufsize=CHUNK_BYTES) as archive:
        for top in tops:
            # A hard link must lead to a name below the same top.
            archive.inodes.clear()  # type: ignore[attr-defined]
            for path, name in _walk(*top):
                try:
                    _add(archive, path, name)
                except FileNotFoundError:
                    continue
                archive.members.clear()  # type: ignore[attr-defined]
    channel.flush()


def _add(archive: tarfile.TarFile, path: str, name: str) -> None:
    # A socket has no entry.
    if not (member := archive.gettarinfo(path, name)):
        return
    if not member.isreg():
        archive.addfile(member)
        return
    with open(path, "rb") as file:
        try:
            archive.addfile(member, file)
        except OSError as error:
            if error.errno:
                raise
            message = f"{as_text(path)} shrank while it was read."
            raise RefusalError("conflict", "file_changed", message, "Try again once it is written.") from None


async def send_folder(path: str, stream: Stream) -> Message:
    """Send an empty message, the archive in chunks, and an empty message again. The folder's name is `.`."""
    os.scandir(path).close()
    await send(stream, {})
    await asyncio.to_thread(_write, Channel(stream), [(path, ".")])
    return Message({})


async def send_matches(patterns: list[str], stream: Stream) -> Message:
    """Send an archive as `send_folder` does, in which each match is `NUMBER/ITS_NAME`."""
    tops = []
    for pattern in patterns:
        if not (matches := sorted(glob.glob(pattern, include_hidden=True))) and not glob.has_magic(pattern):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), pattern)
        tops += matches
    await send(stream, {})
    named = [(path, f"{number}/{os.path.basename(path) or 'root'}") for number, path in enumerate(tops)]
    await asyncio.to_thread(_write, Channel(stream), named)
    return Message({})
