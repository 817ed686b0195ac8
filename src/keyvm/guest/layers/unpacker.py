"""Unpacking a layer or an upload. Each entry is applied whole or not at all, and can safely be repeated."""

import asyncio
import contextlib
import errno
import os
import stat
import tarfile
from collections.abc import Iterable, Sequence
from typing import IO, cast

from keyvm.guest.file_changes import make_folders, remove_tree, require_room
from keyvm.guest.layers.channel import Channel
from keyvm.guest.layers.conflicts import Conflicts
from keyvm.guest.layers.open_files import OpenFiles, regular_file_at
from keyvm.guest.users import User, find_user
from keyvm.protocol import layers, methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Message, RefusalError, Request
from keyvm.protocol.paths import as_text, refusal_for

# All drafts have this name, so the next attempt replaces whatever an interrupted one has left.
_DRAFT = ".keyvm-layer"
_NODE_TYPES = {tarfile.FIFOTYPE: stat.S_IFIFO, tarfile.CHRTYPE: stat.S_IFCHR, tarfile.BLKTYPE: stat.S_IFBLK}


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        (remove_tree if _is_folder(path) else os.unlink)(path)


def _times(member: tarfile.TarInfo) -> tuple[int, int]:
    return layers.time_of(member, "atime"), layers.time_of(member)


def _set_xattrs(path: str, member: tarfile.TarInfo) -> None:
    wanted = layers.xattrs_of(member)
    try:
        if layers.HAS_ALL_XATTRS in member.pax_headers:
            # A folder may have lost one, and a new file may have inherited its folder's default ACL.
            for name in set(os.listxattr(path, follow_symlinks=False)) - wanted.keys():
                os.removexattr(path, name, follow_symlinks=False)
        else:
            # An upload from a Mac has attributes of that system's own, which Linux would refuse.
            wanted = {name: value for name, value in wanted.items() if name == layers.CAPABILITIES}
        for name, value in wanted.items():
            os.setxattr(path, name, value, follow_symlinks=False)
    except OSError as error:
        # Under gVisor no program can set an extended attribute.
        if error.errno != errno.ENOTSUP:
            raise


def _set_attributes(path: str, member: tarfile.TarInfo) -> None:
    """Set the owner first, since that clears the setuid bit and the capabilities, and then the rest."""
    os.lchown(path, member.uid, member.gid)
    if not member.issym():
        os.chmod(path, member.mode)
    _set_xattrs(path, member)
    os.utime(path, ns=_times(member), follow_symlinks=False)


def _fill(path: str, size: int, chunks: Iterable[tuple[int, bytes]]) -> None:
    with open(path, "wb") as file:
        for offset, chunk in chunks:
            file.seek(offset)
            file.write(chunk)
        if file.tell() < size:
            file.truncate(size)


def _copy_into(draft: str, path: str, size: int, runs: Sequence[layers.Run]) -> None:
    with open(draft, "rb", buffering=0) as source:
        require_room(source.fileno(), sum(length for _, length in runs) - os.stat(path).st_blocks * 512)
        chunks = ((at, os.pread(source.fileno(), length, at)) for at, length in layers.chunks_of_runs(runs))
        _fill(path, size, chunks)


class _Unpacker:
    """An archive with an owner is an upload, which deletes nothing and follows links to folders."""

    def __init__(self, archive: tarfile.TarFile, root: str, owner: User | None, conflicts: Conflicts) -> None:
        self._archive = archive
        self._root = root
        self._owner = owner
        self._open_files = OpenFiles(None if owner else archive.pax_headers.get(layers.OPEN_FILES))
        self._folders: dict[str, tarfile.TarInfo] = {}
        self._conflicts = conflicts
        self.keeps_owners = False

    def _path_of(self, name: str) -> str:
        return self._conflicts.place_of(os.path.normpath(os.path.join(self._root, name)))

    def skip(self, member: tarfile.TarInfo) -> None:
        """Pass over an entry that an earlier attempt has applied."""
        self._conflicts.recall(self._path_of(member.name))
        if member.isdir():
            self._folders[self._path_of(member.name)] = member

    def _restore_folder(self, folder: str, member: tarfile.TarInfo) -> None:
        """Make a folder again that was deleted or replaced after the first attempt."""
        if os.path.isdir(self._conflicts.place_of(folder)):
            return
        self._restore_folder(os.path.dirname(folder), member)
        known = self._folders.get(folder)
        if os.path.lexists(path := self._conflicts.place_of(folder)):
            path = self._conflicts.divert(path)
        os.makedirs(path, exist_ok=True)
        if known:
            _set_attributes(path, known)
        else:
            os.chown(path, member.uid, member.gid)

    def _place(self, member: tarfile.TarInfo) -> str | None:
        """Return where an entry goes without replacing anything newer, or None if it is left out."""
        if not self._conflicts.is_resumed:
            return self._path_of(member.name)
        if member.islnk() and not os.path.lexists(self._path_of(member.linkname)):
            # The file was deleted after the first attempt, which had applied only some of its names.
            return None
        self._restore_folder(os.path.dirname(self._path_of(member.name)), member)
        path = self._path_of(member.name)
        if member.isdir() and _is_folder(path):
            return None if self._conflicts.is_changed(path, member) else path
        while not self._open_files.holds(path) and self._conflicts.is_changed(path, member):
            path = self._conflicts.divert(path)
        return path

    def _delete(self, member: tarfile.TarInfo) -> None:
        folder, name = os.path.split(self._path_of(member.name))
        path = os.path.join(folder, name.removeprefix(layers.WHITEOUT))
        if self._conflicts.is_changed(path, member):
            self._conflicts.paths.append(path)
        else:
            _remove(path)

    def apply(self, member: tarfile.TarInfo) -> None:
        if layers.IS_DELETION in member.pax_headers and not self._owner:
            self._delete(member)
            return
        if not (path := self._place(member)):
            return
        if self._owner:
            if not self.keeps_owners:
                member.uid = self._owner.uid
                member.gid = self._owner.gid
            make_folders(os.path.dirname(path), self._owner)
            if os.path.isdir(path) and member.isdir():
                return
            if os.path.isdir(path) and member.isreg():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not member.isdir():
            self._put(member, path)
        else:
            if not _is_folder(path):
                _remove(path)
                os.mkdir(path)
            _set_attributes(path, member)
            self._folders[path] = member

    def finish(self) -> None:
        """Set the folders' times again, since each entry that was put into a folder has moved them."""
        self._open_files.finish()
        for path, member in self._folders.items():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.utime(path, ns=_times(member), follow_symlinks=False)

    def _put(self, member: tarfile.TarInfo, path: str) -> None:
        draft = os.path.join(os.path.dirname(path), _DRAFT)
        _remove(draft)
        try:
            source = self._make(member, path, draft)
            if not member.islnk():
                _set_attributes(source, member)
            if source != draft:
                if (file := regular_file_at(source)) and file == regular_file_at(path):
                    return
                source = self._open_files.spare_name(source, draft)
            elif member.isreg() and self._conflicts.is_rewritten(path, draft):
                path = self._conflicts.divert(path)
            if _is_folder(path):
                remove_tree(path)
            os.rename(source, path)
        finally:
            _remove(draft)

    def _make(self, member: tarfile.TarInfo, path: str, draft: str) -> str:
        """Return the name of a file with the entry's content. It is the draft, unless the file exists."""
        if member.islnk():
            return self._path_of(member.linkname)
        if member.issym():
            os.symlink(member.linkname, draft)
        elif member.type in _NODE_TYPES:
            os.mknod(draft, _NODE_TYPES[member.type], os.makedev(member.devmajor, member.devminor))
        else:
            runs = layers.runs_of(self._archive, member)
            _fill(draft, member.size, layers.read_runs(self._archive, runs))
            if written := self._open_files.file_for(path):
                if not self._is_open_file_newer(path, member, draft):
                    _copy_into(draft, written, member.size, runs)
                else:
                    if self._open_files.is_written_by_command(path):
                        _set_attributes(draft, member)
                        os.rename(draft, self._conflicts.divert(path))
                    mtime = layers.time_header(os.stat(written).st_mtime_ns)
                    member.pax_headers = {**member.pax_headers, "mtime": mtime}
                _remove(draft)
                return written
        return draft

    def _is_open_file_newer(self, path: str, member: tarfile.TarInfo, draft: str) -> bool:
        conflicts = self._conflicts
        if not conflicts.is_resumed:
            return False
        return self._open_files.is_newer(path) or (
            self._open_files.holds(path)
            and (conflicts.is_changed(path, member) or conflicts.is_rewritten(path, draft))
        )


def _apply(channel: Channel, fields: methods.ApplyLayer) -> list[str]:
    root = fields.get("root", "/")
    owner = find_user(fields["owner"]) if "owner" in fields else None
    if "owner" in fields and not owner:
        message = f"There is no user {fields['owner']}."
        raise RefusalError("not_found", "user_not_found", message, "Give one that the base has.")
    if owner:
        make_folders(root, owner)
    if mode := fields.get("root_mode"):
        os.chmod(root, int(mode, 8))
    done = 0
    conflicts = Conflicts(fields.get("resumed"))
    with tarfile.open(fileobj=cast(IO[bytes], channel), mode="r|", bufsize=layers.CHUNK_BYTES) as archive:
        unpacker = _Unpacker(archive, root, owner, conflicts)
        unpacker.keeps_owners = fields.get("keeps_owners", False)
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            try:
                (unpacker.skip if done < fields.get("skip", 0) else unpacker.apply)(member)
            except (OSError, RefusalError) as error:
                path = os.path.join(root, member.name)
                refusal = error if isinstance(error, RefusalError) else refusal_for(error, path)
                refusal.fields["details"]["applied_entries"] = done
                raise refusal from None
            done += 1
        unpacker.finish()
    os.sync()
    return conflicts.paths


async def apply(request: Request[methods.ApplyLayer], stream: Stream) -> Message:
    conflicts = await asyncio.to_thread(_apply, Channel(stream), request.fields)
    named = [as_text(path) for path in conflicts[: layers.MOST_NAMED_CONFLICTS]]
    return Message({"conflicts": len(conflicts), "conflict_paths": named})


async def unpack_upload(folder: str, owner: str, stream: Stream) -> Message:
    try:
        await asyncio.to_thread(_apply, Channel(stream), {"root": folder, "owner": owner})
    except tarfile.TarError as error:
        message = f"The upload is not a whole, uncompressed tar archive ({error})."
        hint = "Send it again. The entries before the fault have been written."
        raise RefusalError("validation_failed", "invalid_archive", message, hint) from None
    return Message({})
