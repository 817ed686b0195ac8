"""Unpacking a layer or an upload. Each entry is whole or absent, and doing one again changes nothing."""

import asyncio
import contextlib
import errno
import os
import shutil
import tarfile
from typing import IO, cast

from keyvm.guest.layers.format import CAPABILITIES, CHUNK_BYTES, IS_DELETION, WHITEOUT, XATTR, Pipe
from keyvm.guest.users import User, find_user
from keyvm.guest.writing import make_folders
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Fields, Message, RefusalError
from keyvm.protocol.paths import refusal_for

# One name for all, so that an interrupted attempt leaves nothing that the next does not replace.
_DRAFT = ".keyvm-layer"


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        (shutil.rmtree if _is_folder(path) else os.unlink)(path)


def _set_attributes(path: str, member: tarfile.TarInfo) -> None:
    os.lchown(path, member.uid, member.gid)
    if not member.issym():
        os.chmod(path, member.mode)
    if capabilities := member.pax_headers.get(XATTR + CAPABILITIES):
        with contextlib.suppress(OSError):
            os.setxattr(path, CAPABILITIES, os.fsencode(capabilities))
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _put(archive: tarfile.TarFile, member: tarfile.TarInfo, root: str, path: str) -> None:
    draft = os.path.join(os.path.dirname(path), _DRAFT)
    _remove(draft)
    try:
        if member.islnk():
            os.link(os.path.join(root, member.linkname), draft, follow_symlinks=False)
        else:
            if member.issym():
                os.symlink(member.linkname, draft)
            elif member.isfifo():
                os.mkfifo(draft)
            elif content := archive.extractfile(member):
                with open(draft, "xb") as file:
                    shutil.copyfileobj(content, file, CHUNK_BYTES)
            _set_attributes(draft, member)
        if _is_folder(path):
            shutil.rmtree(path)
        os.rename(draft, path)
    finally:
        _remove(draft)


def _apply_entry(archive: tarfile.TarFile, member: tarfile.TarInfo, root: str, owner: User | None) -> None:
    """With an owner it is an upload, which deletes nothing and follows the links to folders that it meets."""
    path = os.path.normpath(os.path.join(root, member.name))
    folder, name = os.path.split(path)
    if owner:
        member.uid, member.gid = owner.uid, owner.gid
        make_folders(folder, owner)
        if os.path.isdir(path) and (member.isdir() or member.isreg()):
            if member.isdir():
                return
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    if IS_DELETION in member.pax_headers and not owner:
        _remove(os.path.join(folder, name.removeprefix(WHITEOUT)))
    elif not member.isdir():
        _put(archive, member, root, path)
    else:
        if not _is_folder(path):
            _remove(path)
            os.mkdir(path)
        _set_attributes(path, member)


def _apply(pipe: Pipe, fields: Fields) -> None:
    root, owner = fields.get("root", "/"), find_user(fields["owner"]) if "owner" in fields else None
    if "owner" in fields and not owner:
        message = f"There is no user {fields['owner']}."
        raise RefusalError("not_found", "user_not_found", message, "Give one that the base has.")
    if owner:
        make_folders(root, owner)
    if fields.get("root_mode"):
        os.chmod(root, int(fields["root_mode"], 8))
    done = 0
    with tarfile.open(fileobj=cast(IO[bytes], pipe), mode="r|", bufsize=CHUNK_BYTES) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            try:
                if done >= fields.get("skip", 0):
                    _apply_entry(archive, member, root, owner)
            except OSError as error:
                refusal = refusal_for(error, os.path.join(root, member.name))
                refusal.fields["details"]["applied_entries"] = done
                raise refusal from error
            done += 1
    os.sync()


async def apply(request: Message, stream: Stream) -> Message:
    await asyncio.to_thread(_apply, Pipe(stream), request.fields)
    return Message({})
