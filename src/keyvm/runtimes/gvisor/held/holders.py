"""Naming the processes behind a failed save. The kernel is asked, since its agent is paused with it."""

import asyncio
import itertools
from collections.abc import Iterator

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from keyvm.runtimes.contract import HeldFile, MachineError
from keyvm.runtimes.gvisor import control

_DELETED = " (deleted)"
# A save has no trouble with files that are in the guest's memory.
_IN_MEMORY = ("/dev/", "/run/", "/memfd:", "/SYSV", "/[aio]")
_MAX_NAMED = 5
_MAX_CHARACTERS = 4096
_ANSWER_SECONDS = 5


class _Status(BaseModel):
    pid: int
    comm: str = ""


class _Descriptor(BaseModel):
    path: str = ""


class _Mapping(BaseModel):
    pathname: str = ""


class _Process(BaseModel):
    status: _Status
    cwd: str = ""
    fdlist: list[_Descriptor] = Field(default_factory=list)
    maps: list[_Mapping] = Field(default_factory=list)


_PROCESSES = TypeAdapter(list[_Process])


def _deleted_files(process: _Process) -> Iterator[HeldFile]:
    paths = [*(one.path for one in process.fdlist), *(one.pathname for one in process.maps), process.cwd]
    for path in dict.fromkeys(paths):
        if path.endswith(_DELETED) and not path.startswith(_IN_MEMORY):
            name = path.removesuffix(_DELETED)[:_MAX_CHARACTERS]
            yield HeldFile(process.status.pid, process.status.comm[:_MAX_CHARACTERS], name)


async def holders_of_deleted_files(address: str) -> list[HeldFile]:
    """Takes the address of the control socket. The list is empty if the kernel does not tell."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            processes = _PROCESSES.validate_python(await control.call(address, "ProcfsDump"))
    except (MachineError, TimeoutError, ValidationError):
        return []
    return list(itertools.islice(itertools.chain.from_iterable(map(_deleted_files, processes)), _MAX_NAMED))
