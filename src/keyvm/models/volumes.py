"""Folders that several workspaces share."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from keyvm.models.base import Reply, Request

MAX_VOLUMES = 16
VolumeName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]
MountPath = Annotated[str, Field(max_length=4096, pattern=r"^/[^\x00]*$")]
Access = Literal["ro", "rw"]
_Quota = Annotated[int, Field(ge=1, le=65_536)]


class VolumeOpenRequest(Request):
    name: VolumeName
    quota_gib: _Quota | None = Field(None, description="1 for a new volume; it replaces an existing one's")


class VolumeRequest(Request):
    name: VolumeName
    quota_gib: _Quota
    org_shared: bool = Field(False, description="The organization's other projects may attach it too")


class NamedVolume(Request):
    name: VolumeName
    mode: Access = "rw"


# Volumes are keyed by the path at which each is mounted.
Volumes = Annotated[dict[MountPath, VolumeName | NamedVolume], Field(max_length=MAX_VOLUMES)]


class AttachRequest(Request):
    volume_id: str = Field(max_length=36)
    mount_path: MountPath
    mode: Access = "rw"


class VolumeUsage(Reply):
    used_bytes: int
    measured_at: datetime


class Volume(Reply):
    id: str
    project_id: str
    name: str
    kind: str = "shared"
    state: Literal["available", "deleted"]
    quota_gib: int
    org_shared: bool
    usage: VolumeUsage
    created_at: datetime
    deleted_at: datetime | None = None


class VolumeReply(Reply):
    volume: Volume
    operation: None = Field(None, description="Always null: a volume is ready at once")


class Attachment(Reply):
    id: str
    workspace_id: str
    volume_id: str
    volume_name: str
    mount_path: str
    mode: Access
    state: Literal["attached", "detached"]
    created_at: datetime
