"""How a workspace's files differ from its template's: the guest lists its own, the host those of the base."""

import asyncio
import bisect
import collections
import contextlib
import stat
from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, TypeAdapter

from keyvm.common.errors import KeyvmError
from keyvm.models.files import Change, Changes, FileInfo
from keyvm.protocol import methods
from keyvm.protocol.layers import raw
from keyvm.protocol.link import Stream
from keyvm.protocol.paths import as_text, from_text
from keyvm.runtimes import abilities
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.runtimes.images.bases import ARCHIVE
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.base_files import BaseFile, hash_of, list_base
from keyvm.workspaces.controller import WorkspaceController

Kind = Literal["added", "modified", "metadata", "deleted", "replaced"]
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_LATEST_TIME = 253402300799


# Names travel as hex, since they need not be text.
_Name = Annotated[bytes, BeforeValidator(lambda text: bytes.fromhex(str(text)))]


class _Entry(NamedTuple):
    path: _Name
    mode: int
    uid: int
    gid: int
    size: int
    modified: int
    target: _Name | None
    # An agent of the first release does not send this.
    ctime_ns: int | None = None


_BATCH = TypeAdapter(list[_Entry])
_MOUNTS = TypeAdapter(list[_Name])
# A pair has a path's entry in the base and in the guest, of which one may be missing.
_Pair = tuple[BaseFile | None, _Entry | None]


def _type_of(entry: _Entry | BaseFile) -> str:
    return _TYPES.get(entry.mode & 0o170000, "other")


def _compare(old: BaseFile, new: _Entry) -> Kind | None:
    if _type_of(old) != _type_of(new):
        return "replaced"
    if old.target != new.target or (
        _type_of(new) == "file" and (old.size, old.modified) != (new.size, new.modified)
    ):
        return "modified"
    same_mode = _type_of(new) == "symlink" or old.mode & 0o7777 == new.mode & 0o7777
    return None if same_mode and (old.uid, old.gid) == (new.uid, new.gid) else "metadata"


async def _pairs(
    stream: Stream, base: list[BaseFile], prefix: bytes, after: bytes
) -> AsyncGenerator[list[_Pair]]:
    mounts = _MOUNTS.validate_python((await receive_answer(stream)).fields.get("mounts"))
    covered = tuple(mount + b"/" for mount in mounts)
    start = bisect.bisect_left(base, max(prefix, after + b"\0"), key=lambda entry: entry.path)
    wanted = (
        one
        for one in base[start:]
        if one.path.startswith(prefix) and not (one.path + b"/").startswith(covered)
    )
    old = next(wanted, None)
    while batch := _BATCH.validate_python((await receive_answer(stream)).fields.get("entries", [])):
        pairs: list[_Pair] = []
        for new in batch:
            while old and old.path < new.path:
                pairs.append((old, None))
                old = next(wanted, None)
            if old and old.path == new.path:
                pairs.append((old, new))
                old = next(wanted, None)
            else:
                pairs.append((None, new))
        yield pairs
    if old:
        yield [(one, None) for one in (old, *wanted)]


def _touched(workspace: WorkspaceController, pairs: list[_Pair]) -> set[bytes]:
    """Return the files whose ctime has moved. A program can restore a file's size and mtime, but not that."""
    return {
        old.path
        for old, new in pairs
        if old and new and _type_of(old) == "file" and new.ctime_ns is not None
        if new.ctime_ns != workspace.runtime.ctime_in_base(str(workspace.record.base), old.path)
    }


async def _differences(
    agent: AgentConnection, workspace: WorkspaceController, archive: Path, prefix: str, after: bytes
) -> AsyncGenerator[tuple[Kind, _Entry | BaseFile]]:
    base = await asyncio.to_thread(list_base, archive)
    async with (
        agent.open_call(methods.FILES_WALK({"prefix": prefix, "after": after.hex()})) as stream,
        contextlib.aclosing(_pairs(stream, base, raw(prefix), after)) as batches,
    ):
        async for pairs in batches:
            touched = await asyncio.to_thread(_touched, workspace, pairs)
            for old, new in pairs:
                if old and new:
                    kind = _compare(old, new)
                    if kind in (None, "metadata") and old.path in touched:
                        now = (await agent.call(methods.FILES_HASH({"path": old.path.hex()}))).fields
                        if now.get("sha256") != await asyncio.to_thread(hash_of, archive, old):
                            kind = "modified"
                    if kind:
                        yield kind, new
                elif entry := old or new:
                    yield "deleted" if old else "added", entry


async def _describe(agent: AgentConnection, kind: Kind, entry: _Entry | BaseFile, with_hash: bool) -> Change:
    change = Change(
        path=as_text(entry.path),
        change=kind,
        type=_type_of(entry),
        size_bytes=entry.size,
        mode=f"{entry.mode & 0o7777:04o}",
        uid=entry.uid,
        gid=entry.gid,
        modified_at=datetime.fromtimestamp(min(max(entry.modified, 0), _LATEST_TIME), UTC),
        link_target=as_text(entry.target) if entry.target else None,
    )
    if with_hash and change.type == "file" and kind != "deleted":
        with contextlib.suppress(KeyvmError):
            answer = await agent.call(methods.FILES_STAT({"path": from_text(change.path), "revision": True}))
            change.sha256 = FileInfo.model_validate(answer.fields).revision
        change.hash_skipped = not change.sha256
    return change


async def list_changes(
    access: Access,
    images: Path,
    workspace: WorkspaceController,
    *,
    prefix: str,
    after: bytes,
    limit: int,
    with_hash: bool,
    with_summary: bool,
) -> Changes:
    prefix = from_text(prefix)

    async def question(agent: AgentConnection) -> Changes:
        abilities.require(workspace.record.runtime, "changes")
        archive = images / str(workspace.record.base) / ARCHIVE
        page: list[tuple[Kind, _Entry | BaseFile]] = []
        counts = collections.Counter[str]()
        async with contextlib.aclosing(_differences(agent, workspace, archive, prefix, after)) as differences:
            async for kind, entry in differences:
                counts[kind] += 1
                if len(page) < limit:
                    page.append((kind, entry))
                elif not with_summary:
                    break
        return Changes(
            data=[await _describe(agent, kind, entry, with_hash) for kind, entry in page],
            next_cursor=page[-1][1].path.hex() if counts.total() > limit else None,
            summary=dict(counts) if with_summary else None,
        )

    return await access.ask(workspace, question)
