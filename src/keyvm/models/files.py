"""Files in a workspace."""

import re
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from keyvm.models.base import Binary, Page, Reply, Request


def spell_bytes(text: str) -> str:
    """Write each byte that is not UTF-8, which Python holds as a surrogate, as U+FFFD and two digits."""
    return re.sub("[\udc80-\udcff]", lambda found: f"\ufffd{ord(found[0]) & 0xFF:02X}", text)


_SPELLED = BeforeValidator(lambda value: spell_bytes(value) if isinstance(value, str) else value)
GuestPath = Annotated[
    str,
    Field(
        min_length=1,
        max_length=4096,
        pattern=r"^[^\x00]*$",
        description="Absolute, or from the user's home. U+FFFD followed by 80 to FF stands for that byte",
    ),
    _SPELLED,
]
AbsolutePath = Annotated[str, Field(max_length=4096, pattern=r"^/[^\x00]*$"), _SPELLED]
Mode = Annotated[str, Field(pattern=r"^[0-7]{3,4}$")]
Globs = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00]*$")]], Field(max_length=32)
]


UserName = Annotated[str, Field(pattern=r"^[^\x00/]{1,64}$")]


class FileInfo(Reply):
    path: str
    name: str
    type: str = Field(description="`file`, `directory`, `symlink` or `other`")
    size: int
    mode: str
    uid: int
    gid: int
    modified_at: datetime
    revision: str | None = None
    owner: str | None = None
    group: str | None = None
    link_target: str | None = Field(
        None, description="Where a symbolic link leads, through all further links"
    )
    link_target_type: str | None = Field(None, description="The `type` of what is there, if anything")


class FolderRequest(Request):
    path: GuestPath
    owner: UserName | None = Field(None, description="Who gets new folders. Default: the workspace's user")


class FolderReply(Reply):
    created: bool
    file: FileInfo


class MoveRequest(FolderRequest):
    to: GuestPath


class GuestUser(Reply):
    name: str
    uid: int
    gid: int
    home: str


class Listing(Reply):
    entries: list[FileInfo]
    truncated: bool


class WriteReply(Reply):
    path: str
    bytes_written: int
    sha256: str = Field(description="The hash of the bytes sent")
    revision: str | None = Field(description="The whole file's hash; null after an append past 256 MiB")
    durable: bool
    file: FileInfo


class SearchRequest(Request):
    path: GuestPath
    pattern: str = Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")
    regex: bool = False
    case_insensitive: bool = False
    include: Globs | None = None
    exclude: Globs | None = None
    max_matches: int = Field(200, ge=1, le=5000)
    max_file_bytes: int = Field(1 << 20, ge=1, le=64 << 20)
    context_lines: int = Field(0, ge=0, le=5)


class Match(Reply):
    path: str
    line: int
    column: int
    text: str
    before: list[str] | None = None
    after: list[str] | None = None


class SearchReply(Reply):
    matches: list[Match]
    truncated: bool
    stop_reason: str | None = None
    files_scanned: int


class Edit(Request):
    old_text: str = Field(min_length=1, max_length=1 << 20)
    new_text: str = Field(max_length=1 << 20)
    replace_all: bool = False


class PatchRequest(Request):
    path: GuestPath
    edits: Annotated[list[Edit], Field(min_length=1, max_length=100)] | None = None
    content: Annotated[str, Field(max_length=7 << 20)] | None = None
    expected_revision: Annotated[str, Field(pattern=r"^([0-9a-f]{64}|absent)$")] | None = None
    create_parents: bool = False
    mode: Mode | None = None


class PatchReply(Reply):
    path: str
    revision: str
    previous_revision: str | None
    bytes_written: int
    durable: bool
    replacements: int | None = None
    file: FileInfo


MAX_SEALED_BYTES = 1 << 20


class SealedRequest(Request):
    paths: list[AbsolutePath] = Field(min_length=1, max_length=8)
    generation: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$")] | None = None


class SealedFailure(Reply):
    code: str
    message: str


class SealedItem(Reply):
    index: int
    path: str
    info: FileInfo | None = None
    data: Binary | None = None
    error: SealedFailure | None = None


class SealedReply(Reply):
    generation: str
    epoch: int
    returned_bytes: int
    complete: bool
    items: list[SealedItem]


class Change(Reply):
    """A changed path as it is now or, if it was deleted, as it was."""

    path: str
    change: Literal["added", "modified", "metadata", "deleted", "replaced"]
    type: str
    size_bytes: int
    mode: str
    uid: int
    gid: int
    modified_at: datetime
    link_target: str | None = None
    sha256: str | None = None
    hash_skipped: bool = False


class Changes(Page[Change]):
    summary: dict[str, int] | None = Field(
        None, description="How many there are of each kind, from the cursor on"
    )


class Picture(Reply):
    format: Literal["png", "jpeg"]
    width: int
    height: int
    original_width: int
    original_height: int
    data: Binary


class FileLinkRequest(Request):
    path: GuestPath
    action: Literal["download", "upload"] = "download"
    ttl_seconds: int = Field(3600, ge=1, le=604_800)
    max_bytes: Annotated[int, Field(ge=0)] | None = Field(
        None, description="The most that an upload may have"
    )

    @model_validator(mode="after")
    def _limit_has_an_effect(self) -> Self:
        if self.max_bytes is not None and self.action == "download":
            raise ValueError("max_bytes is only for an upload")
        return self


class FileLink(Reply):
    url: str = Field(repr=False)
    method: Literal["GET", "PUT"]
    expires_at: datetime


class WatchRequest(Request):
    path: GuestPath
    recursive: bool = True


class Watch(Reply):
    id: str
    cursor: int


class FileChange(Reply):
    type: Literal["created", "modified", "metadata", "deleted", "moved_away", "overflow"] = Field(
        description="`overflow` says that changes below the path were missed"
    )
    path: str = Field(description="From the watched folder")
    is_folder: bool


class WatchChanges(Reply):
    changes: list[FileChange]
    cursor: int = Field(description="Pass it as `after` to get the changes that follow")
