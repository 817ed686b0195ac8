"""Host folders in a workspace."""

from typing import Annotated

from pydantic import Field

from keyvm.models.base import Request

_Path = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
MAX_MOUNTS = 16
MAX_PATHS = 256
_Inside = Annotated[list[_Path], Field(max_length=MAX_PATHS)]

# A workspace needs these folders for itself.
RESERVED = ("/dev", "/proc", "/sys", "/run/keyvm", "/var/lib/keyvm")


class Mount(Request):
    host_path: _Path = Field(description="An absolute path of a folder on the daemon's host")
    guest_path: _Path = Field(description="An absolute path")
    read_only: bool = False
    hide: _Inside = Field(default_factory=list, description="Relative paths that the guest cannot read")
    private: _Inside = Field(default_factory=list, description="Relative folders kept on the guest's disk")
    protect: bool = Field(
        True, description="Keep the guest from changing what the host's git, editors and coding agents run"
    )
