"""Naming the processes that a save cannot keep. The kernel is asked, since its agent is paused with it."""

import asyncio
import itertools
import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from keyvm.runtimes.contract import HeldFile, MachineError
from keyvm.runtimes.gvisor import control
from keyvm.runtimes.gvisor.held.records import Record, read_records, write_records
from keyvm.runtimes.gvisor.paths import SHARES

_DELETED = " (deleted)"
# A save has no trouble with files that are in the guest's memory.
_IN_MEMORY = ("/dev/", "/run/", "/memfd:", "/SYSV", "/[aio]")
MAX_NAMED = 5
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

    def paths(self) -> list[str]:
        return [*(one.path for one in self.fdlist), *(one.pathname for one in self.maps), self.cwd]


_PROCESSES = TypeAdapter(list[_Process])


async def _files_in_use(address: str) -> list[HeldFile]:
    """Ask the control socket at this address which files processes use. Return none if it does not tell."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            processes = _PROCESSES.validate_python(await control.call(address, "ProcfsDump"))
    except (MachineError, TimeoutError, ValidationError):
        return []
    return [
        HeldFile(process.status.pid, process.status.comm[:_MAX_CHARACTERS], path[:_MAX_CHARACTERS])
        for process in processes
        for path in dict.fromkeys(process.paths())
    ]


async def holders_of_deleted_files(address: str, failure: str) -> list[HeldFile]:
    """Return the deleted files in use. One that the failure names comes first, as others may be harmless."""
    held = [
        replace(one, path=one.path.removesuffix(_DELETED))
        for one in await _files_in_use(address)
        if one.path.endswith(_DELETED) and not one.path.startswith(_IN_MEMORY)
    ]
    return sorted(held, key=lambda one: repr(os.path.basename(one.path)) not in failure)[:MAX_NAMED]


def _is_file_of(record: Record, path: str) -> bool:
    """Tell whether a guest's path could be this record's. Only the guest knows where shares are mounted."""
    _, _, within_share = (record.path or "").removeprefix(SHARES + "/").partition("/")
    return not record.has_its_name or path.endswith("/" + within_share)


async def note_holders_of_uncopied_files(address: str, records: Path) -> None:
    """Record who uses the files that have no copy, since nothing can be asked once a restore has failed."""
    found = await asyncio.to_thread(read_records, records) if records.exists() else []
    if uncopied := [record for record in found if record.lacks_copy]:
        await asyncio.to_thread(_add_holders, uncopied, await _files_in_use(address))
        await asyncio.to_thread(write_records, records, found)


def _add_holders(records: list[Record], in_use: list[HeldFile]) -> None:
    by_name = defaultdict(list)
    for one in in_use:
        by_name[os.path.basename(one.path.removesuffix(_DELETED))].append(one)
    for record in records:
        holders = (one for one in by_name[record.name] if _is_file_of(record, one.path))
        record.holders = [(one.pid, one.command, one.path) for one in itertools.islice(holders, MAX_NAMED)]
