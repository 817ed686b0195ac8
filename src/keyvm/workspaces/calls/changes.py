"""How a workspace's files differ from its template's: the guest lists its own, the host those of the base."""

import asyncio
import bisect
import collections
import contextlib
import functools
import stat
import tarfile
from collections.abc import AsyncGenerator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, TypeAdapter

from keyvm.common.errors import KeyvmError
from keyvm.models.files import Change, Changes, FileInfo
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.protocol.paths import as_text, from_text
from keyvm.runtimes import abilities
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.runtimes.images.bases import ARCHIVE
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.controller import WorkspaceController

Kind = Literal["added", "modified", "metadata", "deleted", "replaced"]
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_TAR_TYPES = {tarfile.DIRTYPE: stat.S_IFDIR, tarfile.SYMTYPE: stat.S_IFLNK}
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

    @property
    def type(self) -> str:
        return _TYPES.get(self.mode & 0o170000, "other")


_BATCH = TypeAdapter(list[_Entry])
_MOUNTS = TypeAdapter(list[_Name])


def _raw(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


@functools.lru_cache(maxsize=1)
def _manifest(archive: Path) -> list[_Entry]:
    entries: dict[bytes, _Entry] = {}
    with tarfile.open(archive, "r:", encoding="utf-8") as members:
        while member := members.next():
            members.members.clear()  # type: ignore[attr-defined]
            path, linked = (
                b"/" + _raw(name).removeprefix(b"./").strip(b"/") for name in (member.name, member.linkname)
            )
            mode = member.mode & 0o7777 | (stat.S_IFREG if member.isreg() else _TAR_TYPES.get(member.type, 0))
            target = _raw(member.linkname) if member.issym() else None
            entries[path] = _Entry(path, mode, member.uid, member.gid, member.size, int(member.mtime), target)
            if member.islnk() and linked in entries:
                entries[path] = entries[linked]._replace(path=path)
    return sorted(entry for entry in entries.values() if entry.path not in (b"/", b"/."))


def _compare(old: _Entry, new: _Entry) -> Kind | None:
    if old.type != new.type:
        return "replaced"
    if old.target != new.target or (
        new.type == "file" and (old.size, old.modified) != (new.size, new.modified)
    ):
        return "modified"
    same_mode = new.type == "symlink" or old.mode & 0o7777 == new.mode & 0o7777
    return None if same_mode and (old.uid, old.gid) == (new.uid, new.gid) else "metadata"


async def _differences(
    stream: Stream, manifest: list[_Entry], prefix: bytes, after: bytes
) -> AsyncGenerator[tuple[Kind, _Entry]]:
    mounts = _MOUNTS.validate_python((await receive_answer(stream)).fields.get("mounts"))
    covered = tuple(mount + b"/" for mount in mounts)
    start = bisect.bisect_left(manifest, max(prefix, after + b"\0"), key=lambda entry: entry.path)
    wanted = (
        one
        for one in manifest[start:]
        if one.path.startswith(prefix) and not (one.path + b"/").startswith(covered)
    )
    old = next(wanted, None)
    while batch := _BATCH.validate_python((await receive_answer(stream)).fields.get("entries", [])):
        for new in batch:
            while old and old.path < new.path:
                yield "deleted", old
                old = next(wanted, None)
            if not old or old.path > new.path:
                yield "added", new
                continue
            if kind := _compare(old, new):
                yield kind, new
            old = next(wanted, None)
    while old:
        yield "deleted", old
        old = next(wanted, None)


async def _describe(agent: AgentConnection, kind: Kind, entry: _Entry, with_hash: bool) -> Change:
    change = Change(
        path=as_text(entry.path),
        change=kind,
        type=entry.type,
        size_bytes=entry.size,
        mode=f"{entry.mode & 0o7777:04o}",
        uid=entry.uid,
        gid=entry.gid,
        modified_at=datetime.fromtimestamp(min(max(entry.modified, 0), _LATEST_TIME), UTC),
        link_target=as_text(entry.target) if entry.target else None,
    )
    if with_hash and entry.type == "file" and kind != "deleted":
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
        manifest = await asyncio.to_thread(_manifest, images / str(workspace.record.base) / ARCHIVE)
        page: list[tuple[Kind, _Entry]] = []
        counts = collections.Counter[str]()
        async with (
            agent.open_call(methods.FILES_WALK({"prefix": prefix, "after": after.hex()})) as stream,
            contextlib.aclosing(_differences(stream, manifest, _raw(prefix), after)) as differences,
        ):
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
