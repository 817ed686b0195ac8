"""Folders of the home in a workspace's record: volumes, immutable paths, and a file-first tree.

A saved machine knows each by its place in the list, so one that is given up keeps its place until a boot.
"""

import posixpath
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from keyvm.models.volumes import Attachment
from keyvm.protocol import methods
from keyvm.resources.templates.catalog import Version
from keyvm.resources.volumes.catalog import FULL_MARK
from keyvm.runtimes.contract import Share
from keyvm.runtimes.images.bases import IMMUTABLE
from keyvm.store.records import WorkspaceRecord, new_id, now

MAX_PLACES = 200
Kind = Literal["volume", "immutable", "tree"]
Stored = dict[str, Any]


def make(kind: Kind, source: str, name: str, folder: Path, mount_path: str, mode: str) -> Stored:
    """Make an attachment of a folder that is relative to the home."""
    return {
        "id": new_id(),
        "created_at": now().isoformat(),
        "state": "attached",
        "kind": kind,
        "source": source,
        "name": name,
        "folder": folder.as_posix(),
        "mount_path": "/" + posixpath.normpath(mount_path).lstrip("/"),
        "mode": mode,
    }


def attached(record: WorkspaceRecord, *kinds: Kind) -> list[Stored]:
    return [
        one
        for one in record.attachments
        if one["state"] == "attached" and (not kinds or one["kind"] in kinds)
    ]


def images_of(record: WorkspaceRecord) -> set[str]:
    return {one["source"] for one in record.attachments if one["kind"] == "immutable"}


def copied(attachments: list[Stored]) -> list[Stored]:
    return [one | {"id": new_id()} for one in attachments]


def detached(record: WorkspaceRecord, sources: Collection[str | None]) -> WorkspaceRecord:
    places = [one | {"state": "detached"} if one["source"] in sources else one for one in record.attachments]
    return replace(record, attachments=places)


def overlap(first: str, second: str) -> bool:
    return PurePosixPath(first).is_relative_to(second) or PurePosixPath(second).is_relative_to(first)


def follow(record: WorkspaceRecord, newest: Version, images: Path) -> WorkspaceRecord:
    """Take the immutable paths from this version. `images` is relative to the home."""
    assert newest.record
    is_current = record.template_version.get("immutable_version") == newest.number
    if is_current or len(record.attachments) + len(newest.immutable_paths) > MAX_PLACES:
        return record
    # A superseded folder is still served, for the files that are open in it.
    old = attached(record, "immutable")
    places = [one | {"state": "superseded"} if one in old else one for one in record.attachments]
    taken = [one["mount_path"] for one in attached(record, "volume", "tree")]
    taken += [one["guest_path"] for one in record.mounts]
    for number, path in enumerate(newest.immutable_paths):
        # A path that a later version adds must not cover the workspace's own mounts.
        if not any(PurePosixPath(other).is_relative_to(path) for other in taken):
            folder = images / newest.record.base / IMMUTABLE / str(number)
            places.append(make("immutable", newest.record.base, str(newest), folder, path, "ro"))
    version = record.template_version | {"immutable_version": newest.number}
    return replace(record, attachments=places, template_version=version)


def shares(record: WorkspaceRecord, home: Path) -> list[Share]:
    def share(one: Stored) -> Share:
        folder = home / one["folder"]
        mark = folder.with_name(FULL_MARK) if one["kind"] == "volume" else None
        return Share(folder, one["mode"] == "ro", one["state"] != "detached" and folder.is_dir(), True, mark)

    return list(map(share, record.attachments))


def for_guest(record: WorkspaceRecord) -> list[methods.Mount]:
    return [
        {"slot": slot, "guest_path": one["mount_path"], "private": [], "is_fixed": one["kind"] == "immutable"}
        for slot, one in enumerate(record.attachments, len(record.mounts))
        if one["state"] == "attached"
    ]


def view(record: WorkspaceRecord, one: Stored) -> Attachment:
    names = {"workspace_id": record.id, "volume_id": one["source"], "volume_name": one["name"]}
    return Attachment.model_validate(one | names)


def volume_views(record: WorkspaceRecord, with_detached: bool = False) -> list[Attachment]:
    listed = record.attachments if with_detached else attached(record)
    return [view(record, one) for one in listed if one["kind"] == "volume"]
