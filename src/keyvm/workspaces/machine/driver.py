"""Taking a workspace's machine between resident, frozen and saved. Callers hold the workspace's lock."""

import asyncio
import contextlib
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from keyvm import faults
from keyvm.errors import KeyvmError
from keyvm.runtimes.connection import BOOT_SECONDS, AgentConnection
from keyvm.runtimes.contract import (
    NO_SHARES,
    CannotRestoreError,
    CannotSaveError,
    Machine,
    MachineError,
    Shares,
)
from keyvm.store.records import now
from keyvm.workspaces import refusals
from keyvm.workspaces.config import attachments, mounts
from keyvm.workspaces.config.shapes import shape_of, shares_folders
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.machine.sizing import (
    Sizing,
    guest_memory,
    memory_to_start,
    needs_resizing,
    note_start_size,
)
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.tasks import Tasks

_ANSWER_SECONDS = 60
_PREPARING_SECONDS = 300
_DRAIN_SECONDS = 10
LONGEST_FREEZE_SECONDS = _DRAIN_SECONDS + _ANSWER_SECONDS
_AT_RISK = TypeAdapter(list[str])
_READER_IDLE_SECONDS = 10
# A machine whose RAM file cannot grow is killed, so none starts on a disk that is nearly full.
_LEAST_FREE_BYTES = 256 << 20

_log = logging.getLogger(__name__)


class Power:
    def __init__(
        self, tasks: Tasks, egress: Egress, admission: Admission, private_to_host: list[Path]
    ) -> None:
        self.admission = admission
        self.sizing = Sizing(admission)
        self.private_to_host = private_to_host
        self._egress = egress
        self._tasks = tasks
        self.on_awake: list[Callable[[Workspace], object]] = []
        self.on_owned: Callable[[Workspace, Machine], object] = lambda *_: None
        # While the process can still be read.
        self.before_end: Callable[[Workspace], object] = lambda _: None

    def own(self, workspace: Workspace, machine: Machine) -> None:
        workspace.machine, workspace.residency = machine, "frozen"
        self.admission.promised.setdefault(workspace, workspace.record.applied["memory_mib"])
        self.on_owned(workspace, machine)
        self._tasks.spawn(self._notice_death(workspace, machine))

    async def _notice_death(self, workspace: Workspace, machine: Machine) -> None:
        await machine.wait_for_exit()
        if workspace.machine is machine:
            async with workspace.lock:
                if workspace.machine is machine:
                    await self._give_up_memory(workspace)

    async def _give_up_memory(self, workspace: Workspace) -> None:
        """It becomes suspended, so that the resume that boots it can tell the caller what was lost."""
        _log.warning("a machine's memory is lost", extra={"fields": {"workspace_id": workspace.id}})
        await self.switch_off(workspace)
        workspace.memory_generation += 1
        if workspace.state == "running":
            workspace.enter("suspended")
            workspace.end_suspend_request()
            # Otherwise the next sweep stores it, and a daemon that starts before that finds the same.
            with contextlib.suppress(KeyvmError):
                await workspace.store_facts()

    def _shares(self, workspace: Workspace) -> Shares:
        return (
            mounts.shares_of(workspace, self.private_to_host)
            if shares_folders(workspace.record)
            else NO_SHARES
        )

    def serves_current_folders(self, workspace: Workspace) -> bool:
        if not shares_folders(workspace.record) or not workspace.machine:
            return True
        return workspace.machine.serves(mounts.folders_of(workspace))

    async def _connect(self, workspace: Workspace) -> AgentConnection:
        assert workspace.machine
        if not workspace.agent or not workspace.agent.is_up:
            workspace.agent = await AgentConnection.establish(
                workspace.machine,
                lambda stream: (
                    self._egress.accept(workspace, stream) if workspace.keeping.has_say else stream.close()
                ),
            )
            workspace.agent.name = workspace.id
            workspace.agent.before_command = partial(workspace.keeping.note_command, workspace)
            if workspace.can("hotplug"):
                self._tasks.spawn(self.sizing.serve_elastic(workspace, workspace.agent))
        return workspace.agent

    async def _greet(self, workspace: Workspace, seconds: float) -> None:
        async with asyncio.timeout(seconds):
            agent = await self._connect(workspace)
            machine_id = workspace.id.replace("-", "")
            settings = workspace.record.defaults | {"network": self._egress.guest_settings(workspace)}
            settings |= mounts.guest_settings(workspace.record) | {"memory": guest_memory(workspace)}
            await agent.wake(machine_id, f"ws-{machine_id[-8:]}", settings)
        workspace.residency, workspace.stays_frozen = "resident", False
        workspace.last_active = time.monotonic()
        workspace.plan_changed.set()
        faults.reach("guest.woken")
        for listener in self.on_awake:
            listener(workspace)

    async def restore(self, workspace: Workspace) -> None:
        """Raises CannotRestoreError."""
        blueprint = workspace.runtime.blueprint_of(workspace.folder)
        if shares_folders(workspace.record) and not blueprint.shares_folders:
            raise CannotRestoreError("volume_attached")
        workspace.residency = "restoring"
        try:
            require_disk_space(workspace.folder)
            await self.admission.admit_soon(workspace, memory_to_start(workspace))
            self.own(workspace, await workspace.runtime.restore(workspace.folder, self._shares(workspace)))
        except BaseException:
            workspace.residency = "hibernated"
            self.admission.release(workspace)
            raise
        try:
            await self._greet(workspace, _ANSWER_SECONDS)
        except (*GUEST_FAULTS, MachineError, KeyvmError) as error:
            # The guest may only be waiting for room, with its memory whole.
            workspace.residency = "frozen"
            require_disk_space(workspace.folder)
            await self.switch_off(workspace)
            raise CannotRestoreError("guest_unresponsive") from error

    async def boot(self, workspace: Workspace, *, is_second_try: bool = False) -> None:
        """It must have been admitted."""
        try:
            require_disk_space(workspace.folder)
            workspace.memory_generation += 1
            workspace.runtime.reshape(workspace.folder, shape_of(workspace.record))
            note_start_size(workspace)
            await workspace.update(lambda record: replace(record, attachments=attachments.attached(record)))
            machine = await workspace.runtime.boot(workspace.folder, self._shares(workspace))
        except BaseException:
            self.admission.release(workspace)
            raise
        self.own(workspace, machine)
        try:
            await self._greet(workspace, BOOT_SECONDS)
        except (*GUEST_FAULTS, MachineError, KeyvmError) as error:
            console, has_crashed = await machine.diagnose(), await _has_died(machine)
            await self.switch_off(workspace)
            require_disk_space(workspace.folder)
            # An emulating QEMU now and then aborts while the processors of a booting guest remap its devices.
            if has_crashed and not is_second_try:
                await self.admission.admit_soon(workspace, shape_of(workspace.record).memory_mib)
                return await self.boot(workspace, is_second_try=True)
            raise MachineError(f"The workspace did not boot: {console}") from error

    async def catch_up_on_size(self, workspace: Workspace) -> None:
        """A size that cannot be had must not keep the workspace from running."""
        if needs_resizing(workspace):
            await self.wake(workspace)
            try:
                await self.sizing.apply(workspace)
            except KeyvmError as error:
                workspace.notify(f"The workspace does not have its new size yet. {error.message}")

    async def wake(self, workspace: Workspace) -> AgentConnection:
        """Make a running workspace resident, however far it is parked."""
        agent = await self._wake(workspace)
        if self.serves_current_folders(workspace):
            return agent
        # A machine's folders are fixed when its process starts.
        await self.save(workspace)
        return await self._wake(workspace)

    async def _wake(self, workspace: Workspace) -> AgentConnection:
        if not workspace.machine:
            await workspace.keeping.bring(workspace)
            try:
                await self.restore(workspace)
            except CannotRestoreError:
                await self._give_up_memory(workspace)
                raise refusals.not_running() from None
        elif workspace.residency != "resident" or not workspace.agent or not workspace.agent.is_up:
            try:
                await workspace.machine.thaw()
                await self._greet(workspace, _ANSWER_SECONDS)
            except (*GUEST_FAULTS, MachineError) as error:
                self._disconnect(workspace)
                if not await _has_died(workspace.machine):
                    require_disk_space(workspace.folder)
                    raise refusals.unresponsive() from error
                await self._give_up_memory(workspace)
                raise refusals.not_running() from None
        assert workspace.agent
        return workspace.agent

    async def freeze(self, workspace: Workspace, *, drains: bool = True) -> None:
        """Stop user processes, sync the guest's disk, then stop the machine."""
        if not workspace.machine or workspace.residency != "resident":
            return
        if drains:
            await drain(workspace)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await (await self._wake(workspace)).call("pause", {})
        except (*GUEST_FAULTS, KeyvmError):
            # A guest must not be able to keep its machine running. Its memory still holds unsynced writes.
            _log.warning("a guest did not sync its disk", extra={"fields": {"workspace_id": workspace.id}})
        if workspace.machine:
            workspace.residency = "frozen"
            await workspace.machine.freeze()
            faults.reach("guest.frozen")

    async def hold_still(self, workspace: Workspace) -> AgentConnection:
        """Its agent runs, and its user processes are paused until the next `wake`."""
        await self.freeze(workspace)
        if not workspace.machine:
            raise refusals.not_running()
        await workspace.machine.thaw()
        return await self._connect(workspace)

    async def _prepare_to_save(self, workspace: Workspace) -> list[str]:
        """Freezes it, and returns the open files that its memory image might not bring back."""
        await self.freeze(workspace)
        if not workspace.machine or workspace.can("saving_open_files"):
            return []
        await workspace.machine.thaw()
        try:
            async with asyncio.timeout(_PREPARING_SECONDS):
                answer = await (await self._connect(workspace)).call("prepare_to_save", {})
                return _AT_RISK.validate_python(answer.fields.get("at_risk"))
        except GUEST_FAULTS:
            return []
        finally:
            await workspace.machine.freeze()

    async def save(self, workspace: Workspace, *, only_if_whole: bool = False) -> str | None:
        """Afterwards there is no process. Returns why there is no memory image, if it had to be given up.

        With `only_if_whole` it raises CannotSaveError instead, and the machine stays frozen.
        """
        machine, loss = workspace.machine, None
        if not machine:
            return None
        try:
            if await self._prepare_to_save(workspace) and only_if_whole:
                raise CannotSaveError("a process holds a file that a restore might not find")
            self.before_end(workspace)
            loss = await machine.save(or_disk_alone=not only_if_whole)
        except CannotSaveError:
            raise
        except MachineError:
            if not await _has_died(machine):
                raise
            await self._give_up_memory(workspace)
        workspace.machine, workspace.residency, workspace.stopped_at = None, "hibernated", now()
        self._disconnect(workspace)
        self.admission.release(workspace)
        return loss

    async def copy(self, workspace: Workspace, folder: Path, *, for_forks: bool = False) -> None:
        """The workspace is left as it was: awake, parked or suspended."""
        if workspace.keeping.has_untold_loss(workspace):
            raise refusals.resume_required()
        require_disk_space(folder)
        was_resident = workspace.residency == "resident"
        workspace.copies += 1
        try:
            await self._prepare_to_save(workspace)
            if for_forks and await self._can_lend_memory(workspace):
                promised = self.admission.promised[workspace]
                await self.save(workspace)
                if workspace.state == "running":
                    self.admission.promised[workspace] = promised
                    self._tasks.spawn(self.take_up(workspace, stays_awake=was_resident))
            if workspace.machine:
                await workspace.machine.copy_to(folder)
            else:
                await workspace.runtime.clone(workspace.folder, folder)
        finally:
            workspace.copies -= 1
            if was_resident and workspace.machine:
                with contextlib.suppress(KeyvmError):
                    await self.wake(workspace)

    async def _can_lend_memory(self, workspace: Workspace) -> bool:
        """It takes a new process, which would cut the workspace's connections."""
        is_connected = workspace.calls or workspace.views or self._egress.has_connections(workspace)
        return bool(workspace.machine and not is_connected and await workspace.machine.is_quicker_saved())

    async def take_up(self, workspace: Workspace, *, stays_awake: bool = True) -> None:
        """Takes the lock, and wakes a workspace that was stopped for another's sake."""
        async with workspace.lock:
            is_saved = not workspace.machine
            if not is_saved or workspace.state == workspace.record.desired_state == "running":
                with contextlib.suppress(KeyvmError, MachineError, OSError):
                    await self.wake(workspace)
                    if is_saved and not stays_awake:
                        await self.freeze(workspace)
            if not workspace.machine:
                self.admission.release(workspace)

    async def switch_off(self, workspace: Workspace) -> None:
        self.before_end(workspace)
        machine, workspace.machine, workspace.residency = workspace.machine, None, "hibernated"
        self._disconnect(workspace)
        if machine:
            await machine.kill()
            faults.reach("machine.ended")
        self.admission.release(workspace)

    def _disconnect(self, workspace: Workspace) -> None:
        if workspace.agent:
            workspace.agent.close()
            workspace.agent = None

    async def open_reader(self, workspace: Workspace) -> AgentConnection:
        """The copy is never woken, so its user processes stay frozen and its files are as they were saved."""
        if workspace.reader and workspace.reader[1].is_up:
            return workspace.reader[1]
        await self.close_reader(workspace)
        machine = None
        try:
            machine = await workspace.runtime.borrow(workspace.folder)
            async with asyncio.timeout(_ANSWER_SECONDS):
                workspace.reader = machine, await AgentConnection.establish(machine)
        except (*GUEST_FAULTS, CannotRestoreError, MachineError) as error:
            if machine:
                await machine.kill()
            raise refusals.not_running("offline_unavailable") from error
        workspace.last_active = time.monotonic()
        self._tasks.spawn(self._close_reader_when_idle(workspace, workspace.reader))
        return workspace.reader[1]

    async def _close_reader_when_idle(self, workspace: Workspace, reader: object) -> None:
        while workspace.reader is reader:
            await asyncio.sleep(_READER_IDLE_SECONDS / 4)
            if not workspace.calls and time.monotonic() > workspace.last_active + _READER_IDLE_SECONDS:
                async with workspace.lock:
                    if workspace.reader is reader:
                        await self.close_reader(workspace)

    async def close_reader(self, workspace: Workspace) -> None:
        if workspace.reader:
            await drain(workspace)
            (machine, agent), workspace.reader = workspace.reader, None
            agent.close()
            await machine.kill()


def require_disk_space(folder: Path) -> None:
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise refusals.host_disk_full()


async def drain(workspace: Workspace) -> None:
    """Let uploads and downloads finish; one that is cut has to start again."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            await workspace.no_transfers.wait()


async def _has_died(machine: Machine) -> bool:
    """Its sockets close a moment before its process is gone."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(2):
            await machine.wait_for_exit()
            return True
    return False
