"""Files in a workspace. Paths are absolute, or start from the user's home."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack
from urllib.parse import quote

import anyio
import httpx

from keyvm.client import folders
from keyvm.client.connection.cell import Cell
from keyvm.client.connection.wire import Exchange, checked, if_match, once, parse
from keyvm.client.folders import OnProgress, Progress
from keyvm.common.errors import KeyvmError
from keyvm.models.base import Request
from keyvm.models.files import (
    Changes,
    Edit,
    FileChange,
    FileInfo,
    FileLink,
    FileLinkRequest,
    FolderReply,
    FolderRequest,
    GuestPath,
    Listing,
    MoveRequest,
    PatchReply,
    PatchRequest,
    Picture,
    SealedReply,
    SealedRequest,
    SearchReply,
    SearchRequest,
    Watch,
    WatchChanges,
    WatchRequest,
    WriteReply,
)

_CHUNK_BYTES = 256 * 1024
_WATCH_MS = 20_000
_ABANDON_SECONDS = 3


class WriteOptions(TypedDict, total=False):
    append: bool
    create_parents: bool
    mode: str | None
    owner: str | None
    if_tree_revision: int | None


class SearchOptions(TypedDict, total=False):
    regex: bool
    case_insensitive: bool
    include: Sequence[str] | None
    exclude: Sequence[str] | None
    max_matches: int
    max_file_bytes: int
    context_lines: int


@dataclass(frozen=True)
class FileContent:
    data: bytes
    size: int
    """The size of the whole file, even if only a part was read."""
    revision: str | None
    """The SHA-256 of the whole file, if it has at most 16 MiB."""


class _Place(Request):
    path: GuestPath


def _query(path: str, **more: object) -> dict[str, Any]:
    return checked(_Place, path=path) | {name: value for name, value in more.items() if value is not None}


@contextlib.contextmanager
def _local_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"{error.strerror}: {error.filename}."
        raise KeyvmError("bad_request", message, reason="local_file", hint="Check the local path.") from error


class AsyncFiles:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    async def read(self, path: str, *, offset: int = 0, length: int | None = None) -> FileContent:
        response = await self._cell.send(
            Exchange("GET", "/files", _query(path, offset=offset, length=length))
        )
        headers = response.headers
        return FileContent(response.content, int(headers["X-File-Size"]), headers.get("X-File-Revision"))

    async def write(self, path: str, content: bytes | str, **options: Unpack[WriteOptions]) -> WriteReply:
        """Replace or extend a file in one step. Missing folders are made unless `create_parents` is false."""
        data = content.encode() if isinstance(content, str) else content
        return await self._put(path, lambda: data, options)

    async def upload(
        self,
        source: str | os.PathLike[str],
        path: str,
        *,
        on_progress: OnProgress = lambda _: None,
        **options: Unpack[WriteOptions],
    ) -> WriteReply:
        """Copy a local file of any size into the workspace, with the options of `write`.

        A folder's content is copied into `path`, with its modes, times and links, and nothing is deleted.
        """
        if await anyio.Path(source).is_dir():
            if given := [name for name, value in options.items() if value is not None]:
                raise KeyvmError("validation_failed", f"{given[0]} is only for a file.", hint="Leave it out.")
            return await self._upload_folder(Path(source), path, on_progress)
        async with await anyio.open_file(source, "rb") as file:
            if not file.wrapped.seekable():
                raise KeyvmError(
                    "validation_failed",
                    f"{source} can be read only once, and an upload may have to start over.",
                    reason="not_a_regular_file",
                    hint="Save it to a file first.",
                )

            async def chunks() -> AsyncIterator[bytes]:
                await file.seek(0)
                while chunk := await file.read(_CHUNK_BYTES):
                    yield chunk
                    on_progress(Progress(0, file.wrapped.tell()))

            return await self._put(path, chunks, options)

    async def _upload_folder(self, source: Path, path: str, on_progress: OnProgress) -> WriteReply:
        attempts: list[tuple[Progress, Any]] = []

        async def chunks() -> AsyncIterator[bytes]:
            attempts.append((progress := Progress(), digest := hashlib.sha256()))
            archive = folders.pack(source, progress)
            with _local_errors():
                while chunk := await anyio.to_thread.run_sync(next, archive, b""):
                    digest.update(chunk)
                    yield chunk
                    on_progress(progress)

        headers = {"Content-Type": "application/x-tar"}
        await self._cell.send(
            Exchange("PUT", "/files/archive", _query(path), headers=headers, content=chunks)
        )
        progress, digest = attempts[-1]
        folder = await self.stat(path)
        return WriteReply(
            path=folder.path,
            bytes_written=progress.bytes,
            sha256=digest.hexdigest(),
            revision=None,
            durable=True,
            file=folder,
        )

    async def _download_folder(self, path: str, target: Path, on_progress: OnProgress) -> int:
        copied: list[Progress] = []

        async def unpack(response: httpx.Response) -> None:
            chunks = response.aiter_bytes(_CHUNK_BYTES)

            async def next_chunk() -> bytes:
                return await anext(chunks, b"")

            read = partial(anyio.from_thread.run, next_chunk)
            with _local_errors():
                copied.append(await anyio.to_thread.run_sync(folders.unpack, read, target, on_progress))

        await self._cell.send(Exchange("GET", "/files/archive", _query(path), consume=unpack))
        return copied[-1].bytes

    async def download(
        self, path: str, target: str | os.PathLike[str], *, on_progress: OnProgress = lambda _: None
    ) -> int:
        """Copy a file of any size to a local file, which appears only when whole. Return its size.

        A folder's content is copied into `target`, as `upload` does it. Nothing is written outside that.
        """
        destination = Path(target).resolve()
        if (await self.stat(path)).type == "directory":
            return await self._download_folder(path, destination, on_progress)
        if destination.exists() and not destination.is_file():
            raise KeyvmError(
                "validation_failed",
                f"{target} is not a regular file.",
                reason="not_a_regular_file",
                hint="Name a file to write.",
            )
        draft = destination.with_name(f".keyvm-{uuid.uuid4().hex}")

        async def save(response: httpx.Response) -> None:
            async with await anyio.open_file(draft, "wb") as file:
                async for chunk in response.aiter_bytes(_CHUNK_BYTES):
                    await file.write(chunk)
                    on_progress(Progress(0, file.wrapped.tell()))

        try:
            await self._cell.send(Exchange("GET", "/files", _query(path), consume=save))
            if destination.exists():
                draft.chmod(destination.stat().st_mode)
            return draft.replace(destination).stat().st_size
        finally:
            draft.unlink(missing_ok=True)

    async def picture(self, path: str, *, max_edge: int | None = None) -> Picture:
        """Read a picture as a PNG or JPEG that is scaled down to `max_edge` pixels, by default 1,568."""
        return await self._cell.call(Picture, "GET", "/files/picture", _query(path, max_edge=max_edge))

    async def link(
        self, path: str, *, upload: bool = False, ttl_seconds: int | None = None, max_bytes: int | None = None
    ) -> FileLink:
        """Return a URL from which its holder can GET the file or, with `upload`, to which they can PUT it."""
        action = "upload" if upload else "download"
        body = checked(
            FileLinkRequest, path=path, action=action, ttl_seconds=ttl_seconds, max_bytes=max_bytes
        )
        return await self._cell.call(FileLink, "POST", "/files/links", body=body)

    async def watch(
        self,
        path: str,
        on_change: Callable[[FileChange], object],
        *,
        recursive: bool = True,
        on_ready: Callable[[], object] = lambda: None,
    ) -> None:
        """Pass on the changes in a folder until `on_change` returns True. The workspace may park meanwhile.

        `on_ready` is called once no change can be missed. Both are called from threads, and may block.
        """
        body = checked(WatchRequest, path=path, recursive=recursive)
        watch = await self._cell.call(Watch, "POST", "/files/watches", body=body)
        place = f"/files/watches/{quote(watch.id, safe='')}"
        try:
            await anyio.to_thread.run_sync(on_ready)
            while True:
                exchange = Exchange("GET", place, {"after": watch.cursor, "wait_ms": _WATCH_MS})
                found = parse(WatchChanges, await self._cell.send(exchange, wake=False))
                watch.cursor = found.cursor
                for change in found.changes:
                    if await anyio.to_thread.run_sync(on_change, change) is True:
                        return
        finally:
            with anyio.move_on_after(_ABANDON_SECONDS, shield=True), contextlib.suppress(KeyvmError):
                await self._cell.send(Exchange("DELETE", place), wake=False)

    async def stat(self, path: str, *, revision: bool = False) -> FileInfo:
        return await self._cell.call(FileInfo, "GET", "/files/stat", _query(path, revision=revision))

    async def list(self, path: str, *, limit: int | None = None) -> Listing:
        return await self._cell.call(Listing, "GET", "/files/list", _query(path, limit=limit))

    async def search(self, path: str, pattern: str, **options: Unpack[SearchOptions]) -> SearchReply:
        body = checked(SearchRequest, path=path, pattern=pattern, **options)
        return await self._cell.call(SearchReply, "POST", "/files/search", body=body)

    async def edit(
        self,
        path: str,
        edits: Sequence[Edit | Mapping[str, object]],
        *,
        expected_revision: str | None = None,
        if_tree_revision: int | None = None,
    ) -> PatchReply:
        """Replace exact text in a file. Either all of the edits apply, in order, or none does."""
        body = checked(PatchRequest, path=path, edits=edits, expected_revision=expected_revision)
        exchange = Exchange("POST", "/files/patch", body=body, headers=once() | if_match(if_tree_revision))
        return parse(PatchReply, await self._cell.send(exchange))

    async def remove(
        self, path: str, *, recursive: bool = False, if_tree_revision: int | None = None
    ) -> None:
        await self._cell.send(
            Exchange(
                "DELETE",
                "/files",
                _query(path, recursive=recursive),
                headers=once() | if_match(if_tree_revision),
            )
        )

    async def make_folder(self, path: str, *, owner: str | None = None) -> bool:
        """Make a folder and those above it. Return False if it was there already."""
        body = checked(FolderRequest, path=path, owner=owner)
        return (await self._cell.call(FolderReply, "POST", "/files/mkdir", body=body, headers=once())).created

    async def move(self, path: str, to: str, *, owner: str | None = None) -> FileInfo:
        """Rename a file or a folder. That replaces a file at `to`, and makes the folders above it."""
        body = checked(MoveRequest, path=path, to=to, owner=owner)
        return await self._cell.call(FileInfo, "POST", "/files/move", body=body, headers=once())

    async def read_sealed(self, paths: Sequence[str], *, generation: str | None = None) -> SealedReply:
        """Read up to 8 files (1 MiB in all) from one state of a suspended workspace, without waking it."""
        body = checked(SealedRequest, paths=paths, generation=generation)
        return parse(
            SealedReply, await self._cell.send(Exchange("POST", "/files/read-many", body=body), wake=False)
        )

    async def changes(
        self,
        *,
        path_prefix: str = "/",
        limit: int = 200,
        cursor: str | None = None,
        hash: bool = False,
        summary: bool = False,
    ) -> Changes:
        """Return one page of the paths that differ from the workspace's template or image."""
        query = {
            "path_prefix": path_prefix,
            "limit": limit,
            "cursor": cursor or "",
            "hash": hash,
            "summary": summary,
        }
        return await self._cell.call(Changes, "GET", "/changes", query)

    async def _put(
        self, path: str, content: Callable[[], bytes | AsyncIterator[bytes]], options: WriteOptions
    ) -> WriteReply:
        query = _query(path, **{"create_parents": True, **options, "if_tree_revision": None})
        headers = (
            once() | if_match(options.get("if_tree_revision")) | {"Content-Type": "application/octet-stream"}
        )
        return await self._cell.call(WriteReply, "PUT", "/files", query, headers=headers, content=content)
