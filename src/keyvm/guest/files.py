"""The file calls. They act as root, and give new files to the workspace's user."""

import asyncio
import contextlib
import hashlib
import heapq
import io
import os
import stat
from collections.abc import Callable
from typing import cast

from keyvm.guest import paths
from keyvm.guest.defaults import Defaults
from keyvm.guest.file_changes import Draft, make_folders, remove_tree, require_no_mount, sync_folder
from keyvm.guest.users import User, find_user, names_by_id
from keyvm.protocol import edits, methods
from keyvm.protocol.link import Stream
from keyvm.protocol.messages import Fields, Message, RefusalError, Request, receive, send
from keyvm.protocol.paths import as_text, past_the_end, resolve

_CHUNK_BYTES = 256 * 1024
_READ_REVISION_BYTES = 16 << 20
_STAT_REVISION_BYTES = 256 << 20
_REMEMBERED_CHANGES = 2000


class Files:
    def __init__(self, defaults: Defaults) -> None:
        self._defaults = defaults
        self._one_change_at_a_time = asyncio.Lock()
        self._changes: dict[str, tuple[str, Fields]] = {}

    def path_of(self, request: Request[methods.File]) -> str:
        return resolve(request.fields["path"], self._defaults.user.home)

    async def read(self, request: Request[methods.ReadFile], stream: Stream) -> Message:
        """Send the file's size and revision, then its bytes in chunks, and then an empty message."""
        offset = request.fields["offset"]
        length = request.fields["length"]
        file, size, revision = await asyncio.to_thread(_open_for_reading, self.path_of(request))
        with file:
            if offset > size:
                raise past_the_end(size)
            left = size - offset if length is None else min(length, size - offset)
            await send(stream, {"size": size, "revision": revision, "length": left})
            file.seek(offset)
            while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
                await send(stream, {}, chunk)
                left -= len(chunk)
        return Message({})

    async def read_whole(self, request: Request[methods.FileWithLimit], _: Stream) -> Message:
        path = self.path_of(request)
        limit = request.fields["limit"]
        with paths.open_regular(path) as file:
            os.set_blocking(file.fileno(), False)
            content = file.read(limit + 1) or b""
            status = os.fstat(file.fileno())
        if len(content) > limit:
            message = f"The file has more than the {limit} bytes that are left for it."
            raise RefusalError("payload_too_large", "file_too_large", message, "Read it alone, or in parts.")
        return Message(paths.describe(path, status), content)

    async def stat(self, request: Request[methods.StatFile], _: Stream) -> Message:
        path = self.path_of(request)
        info = _describe(path, os.lstat(path), names_by_id(), follows=True)
        if request.fields["revision"] and info["type"] == "file" and info["size"] <= _STAT_REVISION_BYTES:
            info["revision"] = await asyncio.to_thread(paths.revision_of, path)
        return Message(info)

    async def list(self, request: Request[methods.FileWithLimit], _: Stream) -> Message:
        return Message(await asyncio.to_thread(_list, self.path_of(request), request.fields["limit"]))

    async def write(self, request: Request[methods.WriteFile], stream: Stream) -> Message:
        """Write the bytes that follow the request, up to the message that has their hash."""
        path = self.path_of(request)
        fields = request.fields
        draft = Draft(path, self._user(fields.get("owner")), fields["create_parents"])
        try:
            while not (part := await receive(stream)).fields:
                draft.file.write(part.data)
        except BaseException:
            draft.discard()
            raise
        size = draft.file.tell()
        digest = cast(methods.EndOfContent, part.fields)["sha256"]

        def commit() -> Fields:
            draft.commit(fields["mode"], fields["append"])
            revision: str | None = digest
            if fields["append"]:
                revision = paths.revision_of(path) if os.stat(path).st_size <= _STAT_REVISION_BYTES else None
            return _written(path, size, revision) | {"sha256": digest}

        return await self._change_once(request, commit, salt=digest, cleanup=draft.discard)

    async def patch(self, request: Request[methods.PatchFile], _: Stream) -> Message:
        path = self.path_of(request)
        fields = request.fields

        def commit() -> Fields:
            previous = paths.revision_of(path) if "edits" in fields or os.path.exists(path) else None
            edits.check_revision(fields.get("expected_revision"), previous)
            content = request.data
            replacements = None
            if "edits" in fields:
                with paths.open_regular(path) as file:
                    if os.fstat(file.fileno()).st_size > edits.MAX_FILE_BYTES:
                        raise edits.refuse_size()
                    content, replacements = edits.apply_edits(file.read(), fields["edits"])
            draft = Draft(path, self._defaults.user, fields["create_parents"])
            try:
                draft.file.write(content)
                draft.commit(fields.get("mode"))
            finally:
                draft.discard()
            written = _written(path, len(content), hashlib.sha256(content).hexdigest())
            return written | {"previous_revision": previous, "replacements": replacements}

        return await self._change_once(request, commit)

    async def remove(self, request: Request[methods.RemoveFile], _: Stream) -> Message:
        path = self.path_of(request)
        return await self._change_once(request, lambda: _remove(path, request.fields["recursive"]))

    def _user(self, name: str | None) -> User:
        if user := self._defaults.user if name is None else find_user(name):
            return user
        raise RefusalError("not_found", "user_not_found", f"There is no user {name}.", "See /etc/passwd.")

    async def describe_user(self, request: Request[methods.UserName], _: Stream) -> Message:
        return Message(self._user(request.fields["name"])._asdict())

    async def make_folder(self, request: Request[methods.MakeFolder], _: Stream) -> Message:
        path = self.path_of(request)
        owner = self._user(request.fields.get("owner"))

        def make() -> Fields:
            if (existed := os.path.lexists(path)) and not os.path.isdir(path):
                message = f"{as_text(path)} already exists, and is no folder."
                raise RefusalError("conflict", "not_a_directory", message, "Choose another path.")
            make_folders(path, owner)
            return {"created": not existed, "file": _describe(path, os.stat(path), names_by_id())}

        return await self._change_once(request, make)

    async def move(self, request: Request[methods.MoveFile], _: Stream) -> Message:
        path = self.path_of(request)
        target = resolve(request.fields["to"], self._defaults.user.home)
        owner = self._user(request.fields.get("owner"))

        def move() -> Fields:
            if stat.S_ISDIR(os.lstat(path).st_mode):
                require_no_mount(os.path.realpath(path))
            make_folders(os.path.dirname(target), owner)
            os.rename(path, target)
            for folder in {os.path.dirname(path), os.path.dirname(target)}:
                sync_folder(folder)
            return _describe(target, os.lstat(target), names_by_id())

        return await self._change_once(request, move)

    async def _change_once(
        self,
        request: Request[methods.FileChange],
        change: Callable[[], Fields],
        salt: str = "",
        cleanup: Callable[[], None] = lambda: None,
    ) -> Message:
        """Make the change, or repeat the answer if its idempotency key has been seen."""
        key = request.fields["idempotency_key"]
        fingerprint = request.fields["fingerprint"] + salt

        async def attempt() -> Message:
            try:
                async with self._one_change_at_a_time:
                    if key not in self._changes:
                        self._changes[key] = fingerprint, await asyncio.to_thread(change)
                    return self._answer_for(key, fingerprint)
            finally:
                cleanup()

        # A dropped link must not come between a change and the record of it.
        return await asyncio.shield(attempt())

    def _answer_for(self, key: str, fingerprint: str) -> Message:
        recorded, answer = self._changes[key]
        if len(self._changes) > _REMEMBERED_CHANGES:
            del self._changes[next(iter(self._changes))]
        if recorded != fingerprint:
            raise RefusalError(
                "conflict",
                "operation_id_reused",
                "This Idempotency-Key was used for a different request.",
                "Use a new key for each request.",
            )
        return Message(answer)

    async def wait_for_changes(self) -> None:
        async with self._one_change_at_a_time:
            pass


def _open_for_reading(path: str) -> tuple[io.BufferedIOBase, int, str | None]:
    file = paths.open_regular(path)
    size = os.fstat(file.fileno()).st_size
    if size > _READ_REVISION_BYTES:
        return file, size, None
    # Read at once, so that the revision is that of these bytes. Files in /proc report no size at all.
    with file:
        os.set_blocking(file.fileno(), False)
        content = b"".join(
            iter(lambda: file.read(min(_CHUNK_BYTES, _READ_REVISION_BYTES - file.tell())) or b"", b"")
        )
    return io.BytesIO(content), len(content), hashlib.sha256(content).hexdigest()


def _describe(
    path: str, status: os.stat_result, names: tuple[dict[int, str], dict[int, str]], *, follows: bool = False
) -> Fields:
    """Describe an entry with its owners' names and, for a link, with where that leads."""
    link: Fields = {}
    if stat.S_ISLNK(status.st_mode):
        link["link_target"] = as_text(os.path.realpath(path))
        with contextlib.suppress(OSError):
            behind = os.stat(path)
            link["link_target_type"] = paths.describe(path, behind)["type"]
            status = behind if follows else status
    owners = {"owner": names[0].get(status.st_uid), "group": names[1].get(status.st_gid)}
    return paths.describe(path, status) | owners | link


def _list(folder: str, limit: int) -> Fields:
    with os.scandir(folder) as found:
        names = heapq.nsmallest(limit + 1, (entry.name for entry in found))
    entries = []
    owners = names_by_id()
    for name in names[:limit]:
        path = os.path.join(folder, name)
        try:
            entries.append(_describe(path, os.lstat(path), owners))
        except FileNotFoundError:
            continue
    return {"entries": entries, "truncated": len(names) > limit}


def _remove(path: str, recursive: bool) -> Fields:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif os.path.realpath(path) == "/":
        raise RefusalError(
            "validation_failed", "invalid_path", "The root folder cannot be deleted.", "Delete the workspace."
        )
    elif recursive:
        path = os.path.realpath(path)
        remove_tree(path)
    else:
        require_no_mount(os.path.realpath(path))
        os.rmdir(path)
    sync_folder(os.path.dirname(path))
    return {}


def _written(path: str, size: int, revision: str | None) -> Fields:
    info = paths.describe(path, os.stat(path)) | {"revision": revision}
    return {"path": info["path"], "bytes_written": size, "revision": revision, "durable": True, "file": info}
