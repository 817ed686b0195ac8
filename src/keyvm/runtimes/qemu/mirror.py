"""Having QEMU copy a disk while its guest runs, and keep the copy current until the guest is frozen."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from keyvm.runtimes.contract import MachineError
from keyvm.runtimes.qemu.disk import backing_of

_JOB = "copy"
_FILE_NODE = "copy-file"
_DISK_NODE = "copy-disk"
DESCRIPTOR_SET = 7
_POLL_SECONDS = 0.005


class Mirror:
    def __init__(self, execute: Callable[..., Awaitable[Any]]) -> None:
        self._execute = execute

    async def _wait_for(self, status: str) -> None:
        """Wait until the job has this status. Raises MachineError if it fails first."""
        while True:
            job = next((job for job in await self._execute("query-jobs") if job["id"] == _JOB), None)
            if not job or job.get("error") or job["status"] == "concluded" != status:
                raise MachineError(f"QEMU could not copy the disk: {job and job.get('error')}")
            if job["status"] == status:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _call(self, command: str, **arguments: object) -> None:
        await self._execute(command, **{name.replace("_", "-"): value for name, value in arguments.items()})

    async def start(self, depth: int) -> None:
        """Copy the top into the empty file of the descriptor set, and return once the copy has caught up."""
        devices = await self._execute("query-block")
        size = next(one for one in devices if one["device"] == "root")["inserted"]["image"]["virtual-size"]
        # The caller syncs the finished file.
        unflushed = {"no-flush": True}
        file = {"driver": "file", "filename": f"/dev/fdset/{DESCRIPTOR_SET}", "locking": "off"}
        await self._call("blockdev-add", node_name=_FILE_NODE, cache=unflushed, **file)
        disk = {"driver": "qcow2", "file": _FILE_NODE}
        name, kind = backing_of(depth)
        backing = {"backing-file": name, "backing-fmt": kind}
        await self._call("blockdev-create", job_id=_JOB, options={**disk, **backing, "size": size})
        await self._wait_for("concluded")
        await self._call("job-dismiss", id=_JOB)
        # The same files lie beneath the copy, since a write to part of a cluster takes the rest from there.
        base = {"driver": kind, "file": {"driver": "file", "filename": name}}
        await self._call("blockdev-add", node_name=_DISK_NODE, discard="unmap", backing=base, **disk)
        # With blocking writes, a guest that writes quickly cannot outrun the copy.
        how = {"sync": "top", "copy_mode": "write-blocking", "auto_dismiss": False}
        await self._call("blockdev-mirror", job_id=_JOB, device="root", target=_DISK_NODE, **how)
        await self._wait_for("ready")

    async def finish(self) -> None:
        """Complete the copy of a frozen machine. Cancelling a job that is ready does that."""
        await self._call("block-job-cancel", device=_JOB)
        await self._wait_for("concluded")
        await self._call("job-dismiss", id=_JOB)
        await self._call("blockdev-del", node_name=_DISK_NODE)

    async def close(self) -> None:
        """End whatever is left of a copy, also of one that an earlier daemon began."""
        await self._try("job-cancel", id=_JOB)
        with contextlib.suppress(MachineError):
            await self._wait_until_ended()
        await self._try("job-dismiss", id=_JOB)
        for node in (_DISK_NODE, _FILE_NODE):
            await self._try("blockdev-del", node_name=node)
        await self._try("remove-fd", fdset_id=DESCRIPTOR_SET)

    async def _try(self, command: str, **arguments: object) -> None:
        with contextlib.suppress(MachineError):
            await self._call(command, **arguments)

    async def _wait_until_ended(self) -> None:
        while any(job["status"] != "concluded" for job in await self._execute("query-jobs")):
            await asyncio.sleep(_POLL_SECONDS)
