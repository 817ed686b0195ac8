"""Describing, listing, moving and watching files."""

import contextlib
import stat
from datetime import UTC
from urllib.parse import quote

import anyio
from pydantic import Field

from keyvm.client.connection.wire import Exchange, checked
from keyvm.common.errors import KeyvmError
from keyvm.models.files import FileInfo, Watch, WatchChanges, WatchRequest
from keyvm.server.e2b.context import Inside
from keyvm.server.e2b.errors import unsupported
from keyvm.server.e2b.rpc import Emit, Reply, Service
from keyvm.server.e2b.wire import Wire

service = Service("filesystem.Filesystem", {"keepalive": {}})
_MAX_ENTRIES = 10_000
_MAX_ENTRIES_IN_ALL = 100_000
_WAIT_MS = 5000
_ABANDON_SECONDS = 3
_EVENTS = {
    "created": "CREATE",
    "modified": "WRITE",
    "metadata": "CHMOD",
    "deleted": "REMOVE",
    "moved_away": "RENAME",
}


class At(Wire):
    path: str = ""


class _List(At):
    depth: int = Field(1, ge=0)


class _Move(Wire):
    source: str = ""
    destination: str = ""


class _Watch(At):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False


class _Watcher(Wire):
    watcher_id: str = Field(pattern=r"^[0-9a-f]{1,64}$")


def _entry(info: FileInfo) -> Reply:
    kind = info.link_target_type or info.type
    mode = int(info.mode, 8)
    letter = "l" if info.link_target else "d" if kind == "directory" else "-"
    entry = {
        "name": info.name,
        "path": info.path,
        "type": f"FILE_TYPE_{kind.upper() if kind in ('directory', 'symlink') else 'FILE'}",
        "size": str(info.size),
        "mode": mode & 0o777,
        "permissions": letter + stat.filemode(mode)[1:],
        "owner": info.owner or str(info.uid),
        "group": info.group or str(info.gid),
        "modifiedTime": info.modified_at.astimezone(UTC).isoformat().replace("+00:00", "Z"),
    }
    return entry | ({"symlinkTarget": info.link_target, "isSymlink": True} if info.link_target else {})


@service.procedure("Stat")
async def describe(inside: Inside, request: At) -> Reply:
    return {"entry": _entry(await inside.workspace.files.stat(await inside.path(request.path)))}


@service.procedure("ListDir")
async def list_folder(inside: Inside, request: _List) -> Reply:
    entries: list[FileInfo] = []
    pending = [(await inside.path(request.path), 1)]
    while pending:
        folder, depth = pending.pop()
        listing = await inside.workspace.files.list(folder, limit=_MAX_ENTRIES)
        entries += listing.entries
        if listing.truncated or len(entries) > _MAX_ENTRIES_IN_ALL:
            what = f"Listing over {_MAX_ENTRIES:,} entries of a folder, or {_MAX_ENTRIES_IN_ALL:,} in all,"
            raise unsupported(what, "Run `find`.")
        if depth < request.depth:
            pending += [(one.path, depth + 1) for one in listing.entries if one.type == "directory"]
    return {"entries": [_entry(one) for one in sorted(entries, key=lambda one: one.path.split("/"))]}


@service.procedure("MakeDir")
async def make_folder(inside: Inside, request: At) -> Reply:
    path = await inside.path(request.path)
    if not await inside.workspace.files.make_folder(path, owner=inside.user):
        raise KeyvmError("conflict", f"The folder {path} already exists.", reason="already_exists")
    return await describe(inside, At(path=path))


@service.procedure("Move")
async def move(inside: Inside, request: _Move) -> Reply:
    source, target = await inside.path(request.source), await inside.path(request.destination)
    return {"entry": _entry(await inside.workspace.files.move(source, target, owner=inside.user))}


@service.procedure("Remove")
async def remove(inside: Inside, request: At) -> None:
    if not request.path:
        raise KeyvmError("bad_request", "The path is empty.", hint="Name what to remove.")
    try:
        await inside.workspace.files.remove(await inside.path(request.path), recursive=True)
    except KeyvmError as error:
        if error.reason != "path_not_found":
            raise


def _path_of(watch_id: str) -> str:
    return f"/files/watches/{quote(watch_id, safe='')}"


async def _changes(inside: Inside, watch_id: str, **query: int) -> tuple[list[Reply], int]:
    exchange = Exchange("GET", _path_of(watch_id), query, repeatable="after" in query)
    found = WatchChanges.model_validate_json((await inside.cell.send(exchange, wake=False)).content)
    if any(change.type == "overflow" for change in found.changes):
        raise KeyvmError("conflict", "The watch has missed changes.", hint="List the folder afresh.")
    events = [{"name": one.path, "type": f"EVENT_TYPE_{_EVENTS[one.type]}"} for one in found.changes]
    return events, found.cursor


@service.procedure("CreateWatcher")
async def start_watch(inside: Inside, request: _Watch) -> Reply:
    if request.include_entry or request.allow_network_mounts:
        raise unsupported("includeEntry" if request.include_entry else "allowNetworkMounts")
    body = checked(WatchRequest, path=await inside.path(request.path), recursive=request.recursive)
    return {"watcherId": (await inside.cell.call(Watch, "POST", "/files/watches", body=body)).id}


@service.procedure("GetWatcherEvents")
async def read_watch(inside: Inside, request: _Watcher) -> Reply:
    # A workspace that has parked holds its last changes until something wakes it.
    await inside.workspace.commands.running()
    return {"events": (await _changes(inside, request.watcher_id))[0]}


@service.procedure("RemoveWatcher")
async def stop_watch(inside: Inside, request: _Watcher) -> None:
    await inside.cell.send(Exchange("DELETE", _path_of(request.watcher_id)), wake=False)


@service.procedure("WatchDir")
async def follow_watch(inside: Inside, request: _Watch, emit: Emit) -> None:
    watch_id = (await start_watch(inside, request))["watcherId"]
    cursor = 0
    try:
        await emit({"start": {}})
        while True:
            events, cursor = await _changes(inside, watch_id, after=cursor, wait_ms=_WAIT_MS)
            for event in events:
                await emit({"filesystem": event})
            await inside.require_running()
    finally:
        with anyio.move_on_after(_ABANDON_SECONDS, shield=True), contextlib.suppress(KeyvmError):
            await stop_watch(inside, _Watcher(watcher_id=watch_id))
