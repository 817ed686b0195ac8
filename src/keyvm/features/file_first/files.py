"""The file calls of a file-first workspace, with no machine. They answer as a guest's would."""

import asyncio
import contextlib
import errno
import hashlib
import posixpath
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.features.file_first import nodes
from keyvm.features.file_first.nodes import Entry, os_error
from keyvm.features.file_first.revisions import Revisions
from keyvm.features.file_first.search import search
from keyvm.models.files import (
    FileInfo,
    Listing,
    PatchReply,
    PatchRequest,
    SearchReply,
    SearchRequest,
    WriteReply,
)
from keyvm.models.trees import ROOT
from keyvm.protocol import edits, paths
from keyvm.protocol.messages import RefusalError
from keyvm.store.blobs import Batch
from keyvm.store.marks import Mark
from keyvm.workspaces.calls.files import FileHead, require_one_kind
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.machine.disk_space import require_disk_space

_CHUNK_BYTES = 256 * 1024
_LATEST_TIME = 253402300799
# A change takes the entry at a path, and returns the new entry and the reply.
Change = Callable[[Entry | None], tuple[Entry | None, dict[str, Any]]]


@contextlib.contextmanager
def _as_a_guest_refuses(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RefusalError) as error:
        refusal = error if isinstance(error, RefusalError) else paths.refusal_for(error, path)
        raise KeyvmError(**refusal.fields) from None


def _resolve(text: str) -> str:
    return paths.resolve(paths.from_text(text), ROOT)


def _describe(workspace: WorkspaceController, path: str, entry: Entry, *, revision: bool = False) -> FileInfo:
    uid, gid = workspace.record.defaults["owner"]
    return FileInfo(
        path=paths.as_text(path),
        name=paths.as_text(posixpath.basename(path)),
        type=entry.type,
        size=len(entry.content) if entry.type == "symlink" else entry.size,
        mode=f"{entry.mode:04o}",
        uid=uid,
        gid=gid,
        modified_at=datetime.fromtimestamp(min(max(entry.modified_ns / 1e9, 0), _LATEST_TIME), UTC),
        revision=entry.content if revision and entry.type == "file" else None,
    )


def _regular(entry: Entry | None) -> Entry | None:
    if entry and entry.type == "directory":
        raise os_error(errno.EISDIR)
    return entry


def _file(old: Entry | None, mode: str | None, size: int, content: str) -> Entry:
    return Entry(
        "file", int(mode, 8) if mode else old.mode if old else 0o644, size, 0, time.time_ns(), content
    )


def _written(workspace: WorkspaceController, path: str, entry: Entry, size: int) -> dict[str, Any]:
    info = _describe(workspace, path, entry, revision=True).model_dump(mode="json")
    return {
        "path": info["path"],
        "bytes_written": size,
        "revision": entry.content,
        "durable": True,
        "file": info,
    }


class TreeFiles:
    """The file calls of one request. With `expected`, changes need the tree at that revision."""

    def __init__(self, revisions: Revisions, expected: int | None) -> None:
        self._revisions = revisions
        self._trees = revisions.trees
        self._blobs = revisions.trees.blobs
        self._expected = expected

    async def _find(self, workspace: WorkspaceController, path: str, *, follow: bool = True) -> Entry:
        workspace.note_use()
        root = await self._revisions.root(workspace)
        with _as_a_guest_refuses(path):
            _, entry = await asyncio.to_thread(self._trees.find, root, path, follow=follow, reads=True)
            if not entry:
                raise os_error(errno.ENOENT)
        return entry

    async def stat(self, workspace: WorkspaceController, path: str, revision: bool) -> FileInfo:
        entry = await self._find(workspace, path := _resolve(path), follow=False)
        if entry.type == "symlink":
            with contextlib.suppress(KeyvmError):
                entry = await self._find(workspace, path)
        return _describe(workspace, path, entry, revision=revision)

    async def list(self, workspace: WorkspaceController, path: str, limit: int) -> Listing:
        folder = await self._find(workspace, path := _resolve(path))
        with _as_a_guest_refuses(path):
            if folder.type != "directory":
                raise os_error(errno.ENOTDIR)
            node = await asyncio.to_thread(self._trees.node, folder.content)
        entries = [_describe(workspace, f"{path}/{name}", node[name]) for name in sorted(node)[:limit]]
        return Listing(entries=entries, truncated=len(node) > limit)

    async def search(self, workspace: WorkspaceController, request: SearchRequest) -> SearchReply:
        top = await self._find(workspace, path := _resolve(request.path))
        return await asyncio.to_thread(search, self._trees, path, top, request)

    async def read(
        self, workspace: WorkspaceController, path: str, offset: int, length: int | None
    ) -> AsyncGenerator[FileHead | bytes]:
        entry = await self._find(workspace, path := _resolve(path))
        with _as_a_guest_refuses(path):
            _regular(entry)
            if offset > entry.size:
                raise paths.past_the_end(entry.size)
        left = entry.size - offset if length is None else min(length, entry.size - offset)
        with (await self._blobs.fetch(entry.content)).open("rb") as file:
            yield FileHead(size=entry.size, length=left, revision=entry.content, served_from="disk")
            file.seek(offset)
            while left and (chunk := await asyncio.to_thread(file.read, min(left, _CHUNK_BYTES))):
                left -= len(chunk)
                yield chunk

    async def _change(
        self,
        workspace: WorkspaceController,
        batch: Batch,
        action: str,
        path: str,
        change: Change,
        key: str | None,
        request: object,
        create_parents: bool = False,
    ) -> dict[str, Any]:
        def apply(root: str) -> tuple[str, dict[str, Any]]:
            parts, old = self._trees.find(root, path, follow=action != "delete", reads=False)
            if not parts and action == "delete":
                raise RefusalError(
                    "validation_failed", "invalid_path", f"{ROOT} stays.", "Restore revision 0."
                )
            new, reply = change(old)
            top = self._trees.with_entry(
                batch, self._trees.top(root), parts, new, create_parents, time.time_ns()
            )
            if new:
                nodes.require_fitting(top.size, top.entries, workspace.record.disk_gib)
            batch.commit()
            return top.content, reply

        hashes = (
            repr(one).encode(errors="replace") for one in ((workspace.id, key), (action, path, request))
        )
        mark = Mark(*(hashlib.sha256(one).hexdigest() for one in hashes)) if key else None
        async with self._revisions.changing(workspace):
            if (earlier := await self._revisions.repeat_of(mark)) is not None:
                return earlier
            self._revisions.require_free(workspace, self._expected)
            with _as_a_guest_refuses(path):
                root, reply = await asyncio.to_thread(apply, await self._revisions.root(workspace))
            await self._revisions.publish(
                workspace, root, f"{action} {paths.as_text(path)}", mark=mark, reply=reply
            )
            return reply

    async def write(
        self,
        workspace: WorkspaceController,
        path: str,
        content: AsyncIterator[bytes],
        *,
        mode: str | None,
        create_parents: bool,
        append: bool,
        key: str | None,
    ) -> WriteReply:
        def change(old: Entry | None) -> tuple[Entry, dict[str, Any]]:
            whole = sent
            if _regular(old) and old and append:
                with contextlib.closing(batch.draft()) as whole:
                    for part in (self._blobs.path(old.content), sent.path):
                        with part.open("rb") as file:
                            whole.copy_from(file)
            entry = _file(old, mode, whole.size, whole.name)
            return entry, _written(workspace, path, entry, sent.size) | {"sha256": sent.name}

        path = _resolve(path)
        with self._blobs.lease(), self._blobs.batch() as batch:
            with contextlib.closing(batch.draft()) as sent:
                async for chunk in content:
                    nodes.require_fitting(sent.size + len(chunk), 0, workspace.record.disk_gib)
                    require_disk_space(self._blobs.drafts)
                    if chunk:
                        await asyncio.to_thread(sent.write, chunk)
            request = sent.name, mode, create_parents, append
            reply = await self._change(workspace, batch, "write", path, change, key, request, create_parents)
        return WriteReply.model_validate(reply)

    async def patch(
        self, workspace: WorkspaceController, request: PatchRequest, key: str | None
    ) -> PatchReply:
        def change(old: Entry | None) -> tuple[Entry, dict[str, Any]]:
            if not _regular(old) and request.edits:
                raise os_error(errno.ENOENT)
            previous = old.content if old else None
            edits.check_revision(request.expected_revision, previous)
            content = (request.content or "").encode()
            replacements = None
            if old and request.edits:
                if old.size > edits.MAX_FILE_BYTES:
                    raise edits.refuse_size()
                wanted = [edit.model_dump() for edit in request.edits]
                content, replacements = edits.apply_edits(self._blobs.path(old.content).read_bytes(), wanted)
            entry = _file(old, request.mode, len(content), batch.add(content))
            more = {"previous_revision": previous, "replacements": replacements}
            return entry, _written(workspace, path, entry, entry.size) | more

        require_one_kind(request)
        path = _resolve(request.path)
        with self._blobs.batch() as batch:
            reply = await self._change(
                workspace, batch, "edit", path, change, key, request, request.create_parents
            )
        return PatchReply.model_validate(reply)

    async def remove(
        self, workspace: WorkspaceController, path: str, recursive: bool, key: str | None
    ) -> None:
        def change(old: Entry | None) -> tuple[None, dict[str, Any]]:
            if not old or (old.entries and not recursive):
                raise os_error(errno.ENOTEMPTY if old else errno.ENOENT)
            return None, {}

        with self._blobs.batch() as batch:
            await self._change(workspace, batch, "delete", _resolve(path), change, key, recursive)
