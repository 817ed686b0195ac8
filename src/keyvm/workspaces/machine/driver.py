"""Taking a workspace's machine from one state to another. Only a turn has a driver."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, assert_never, cast

from pydantic import TypeAdapter

from keyvm.common import faults
from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import State
from keyvm.protocol import methods
from keyvm.protocol.link import Stream
from keyvm.runtimes.connection import BOOT_SECONDS, AgentConnection
from keyvm.runtimes.contract import (
    CannotRestoreError,
    CannotSaveError,
    Machine,
    MachineError,
    Shares,
)
from keyvm.runtimes.host.files import most_open_files
from keyvm.store.records import WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.config import attachments, mounts
from keyvm.workspaces.config.shapes import Size, shape_of, shares_folders
from keyvm.workspaces.events import (
    MachineEnding,
    MachineFroze,
    MachinePausing,
    MachineStarted,
    MachineThawing,
    MachineWaking,
    MachineWoke,
)
from keyvm.workspaces.machine import shrinking, sizing
from keyvm.workspaces.machine.copying import Copier
from keyvm.workspaces.machine.disk_space import require_disk_space
from keyvm.workspaces.machine.losses import NotSavableError
from keyvm.workspaces.machine.state import (
    Awake,
    Frozen,
    MachineState,
    Paused,
    Reading,
    Remote,
    Restoring,
    Stopped,
    WithProcess,
)
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.tasks import log_failure

if TYPE_CHECKING:
    from keyvm.workspaces.controller import Turn, WorkspaceController
    from keyvm.workspaces.machine.host import Host

_ANSWER_SECONDS = 60
_PREPARING_SECONDS = 300
_DRAIN_SECONDS = 10
LONGEST_PAUSE_SECONDS = _DRAIN_SECONDS + _ANSWER_SECONDS
_READER_IDLE_SECONDS = 10
_AT_RISK = TypeAdapter(list[str])
_log = logging.getLogger(__name__)


class MachineDriver:
    def __init__(
        self,
        workspace: WorkspaceController,
        host: Host,
        set_state: Callable[[MachineState], None],
        enter: Callable[[State], None],
    ) -> None:
        self._workspace = workspace
        self._host = host
        self._set = set_state
        self._enter = enter

    @property
    def _state(self) -> MachineState:
        return self._workspace.machine_state

    def mark_remote(self) -> None:
        self._set(Remote())

    async def download(self) -> None:
        """Make sure that the machine's folder and its checkpoints are on this host."""
        if self._workspace.has_left:
            raise MovedError
        if isinstance(self._state, Remote):
            await self._host.backend.download(self._workspace)
            self._set(Stopped())

    @property
    def is_shrunk(self) -> bool:
        return self._host.admission.is_shrunk(self._workspace)

    async def adopt(self) -> bool:
        """Take over the process that an earlier daemon has left running, and tell whether there is one."""
        if machine := await self._workspace.runtime.adopt(self._workspace.folder):
            self._own(machine)
            shrinking.adopt(self._workspace, machine, self._host.admission)
        return bool(machine)

    def _own(self, machine: Machine) -> None:
        workspace = self._workspace
        self._set(Frozen(machine))
        self._host.admission.assume(workspace, workspace.record.applied["memory_mib"])
        self._host.events.emit(MachineStarted(workspace, machine))
        self._host.tasks.spawn(_watch_for_exit(workspace, machine))

    async def _connect(self) -> AgentConnection:
        state = self._state
        workspace = self._workspace
        host = self._host
        assert isinstance(state, WithProcess)
        if state.agent and state.agent.is_up:
            return state.agent

        def accept(stream: Stream) -> None:
            if host.backend.has_lease:
                host.egress.accept(workspace, stream)
            else:
                stream.close()

        agent = await AgentConnection.establish(state.machine, accept)
        agent.name = workspace.id
        self._set(replace(state, agent=agent))
        if workspace.can("hotplug"):
            host.tasks.spawn(sizing.serve_elastic(workspace, agent, host.admission))
        return agent

    async def _greet(self, machine: Machine, shares: Shares, seconds: float) -> AgentConnection:
        """Give the agent its clock, its identity and its settings, upon which the user's processes run."""
        workspace = self._workspace
        async with workspace.stalls.timeout(seconds):
            agent = await self._connect()
            record = workspace.record
            machine_id = workspace.id.replace("-", "")
            settings: methods.Settings = {
                **cast(methods.CommandDefaults, record.defaults),
                "network": self._host.egress.guest_settings(workspace),
                "mounts": mounts.for_guest(record, shares),
                "host_open_files": most_open_files()[1],
                "memory": sizing.guest_memory(workspace),
            }
            self._host.events.emit(MachineWaking(workspace))
            await agent.wake(machine_id, f"ws-{machine_id[-8:]}", settings)
        self._set(Awake(machine, agent, Size.of(record)))
        workspace.activity.note_active()
        faults.reach("guest.woken")
        self._host.events.emit(MachineWoke(workspace))
        return agent

    async def restore(self) -> AgentConnection:
        """Continue from the memory image. Raises CannotRestoreError."""
        workspace = self._workspace
        await self.close_reader()
        if mounts.need_boot(workspace.record):
            raise CannotRestoreError("mounts_changed")
        if (
            shares_folders(workspace.record)
            and not workspace.runtime.blueprint_of(workspace.folder).shares_folders
        ):
            raise CannotRestoreError("volume_attached")
        stopped = self._state
        self._set(Restoring())
        try:
            require_disk_space(workspace.folder)
            await self._host.admission.admit_soon(workspace, sizing.memory_to_start(workspace))
            shares = await mounts.shares_of(workspace, self._host.private_folders)
            machine = await workspace.runtime.restore(workspace.folder, shares)
        except BaseException:
            self._set(stopped)
            self._host.admission.release(workspace)
            raise
        self._own(machine)
        try:
            return await self._greet(machine, shares, _ANSWER_SECONDS)
        except (*GUEST_FAULTS, MachineError, KeyvmError) as error:
            # The guest may only be waiting for room on the disk, with its memory whole.
            require_disk_space(workspace.folder)
            await self.switch_off()
            raise CannotRestoreError("guest_unresponsive") from error

    async def boot(self, *, is_second_try: bool = False) -> None:
        """Start from the disk. The caller has had the machine admitted."""
        workspace = self._workspace
        try:
            require_disk_space(workspace.folder)
            workspace.sessions.lose_all()
            await workspace.runtime.reshape(workspace.folder, shape_of(workspace.record))
            sizing.note_start_size(workspace)
            # A crash must not leave an image with the old mounts beside a record that no longer says so.
            if mounts.need_boot(workspace.record):
                await asyncio.to_thread(workspace.runtime.drop_memory, workspace.folder, "mounts_changed")
            await workspace.update(_as_booted)
            shares = await mounts.shares_of(workspace, self._host.private_folders)
            machine = await workspace.runtime.boot(workspace.folder, shares)
        except BaseException:
            self._host.admission.release(workspace)
            raise
        self._own(machine)
        try:
            await self._greet(machine, shares, BOOT_SECONDS)
        except (*GUEST_FAULTS, MachineError, KeyvmError) as error:
            console = await machine.diagnose()
            has_crashed = await _has_died(machine)
            await self.switch_off()
            require_disk_space(workspace.folder)
            # An emulating QEMU now and then aborts while the processors of a booting guest remap its devices.
            if has_crashed and not is_second_try:
                await self._host.admission.admit_soon(workspace, shape_of(workspace.record).memory_mib)
                return await self.boot(is_second_try=True)
            raise MachineError(f"The workspace did not boot: {console}") from error

    async def wake(self) -> AgentConnection:
        """Make a running workspace awake, however far it is parked."""
        agent = await self._wake()
        if await mounts.are_served(self._workspace):
            return agent
        # A machine's folders are fixed when its process starts.
        await self.save()
        return await self._wake()

    async def _wake(self) -> AgentConnection:
        match state := self._state:
            case Awake() if state.agent.is_up:
                return state.agent
            case Awake() | Paused() | Frozen():
                shares = await mounts.host_folders_of(self._workspace.record)
                if self.is_shrunk:
                    await self._readmit()
                try:
                    await self._thaw(state)
                    return await self._greet(state.machine, shares, _ANSWER_SECONDS)
                except (*GUEST_FAULTS, MachineError) as error:
                    self._disconnect()
                    if not await _has_died(state.machine):
                        require_disk_space(self._workspace.folder)
                        raise refusals.unresponsive() from error
            case Stopped() | Remote() | Reading() | Restoring():
                await self.download()
                with contextlib.suppress(CannotRestoreError):
                    return await self.restore()
            case _:
                assert_never(state)
        await self.give_up_memory()
        raise refusals.not_running()

    async def _thaw(self, state: WithProcess) -> None:
        self._host.events.emit(MachineThawing(self._workspace))
        await state.machine.thaw()
        if state.agent:
            state.agent.release_writes()

    async def _readmit(self) -> None:
        try:
            await shrinking.readmit(self._workspace, self._host.admission)
        except KeyvmError:
            # Machines that all wait for room while each holds some could wait for ever.
            if self._workspace not in self._host.admission.held:
                await self.hibernate()
            raise

    async def wake_if_running(self, *, then_freeze: bool = False) -> None:
        """Wake a workspace that was stopped for another's sake. If that fails, its next call tries again."""
        workspace = self._workspace
        was_saved = not workspace.machine
        if not was_saved or workspace.state == workspace.record.desired_state == "running":
            with contextlib.suppress(KeyvmError, MachineError, OSError):
                await self.wake()
                if was_saved and then_freeze:
                    await self.freeze()
        if not workspace.machine:
            self._host.admission.release(workspace)

    async def resize(self) -> None:
        """Wake the machine, and bring it as near to the size in its record as it can come without a boot."""
        await self.wake()
        state = self._state
        assert isinstance(state, Awake)
        self._set(replace(state, size=Size.of(self._workspace.record)))
        await sizing.apply(self._workspace, state, self._host.admission)

    async def pause(self, *, drains: bool = True, is_hold: bool = False) -> None:
        """Stop an awake machine's processes and sync its disk. A hold stops its commands' timeouts too."""
        if not isinstance(self._state, Awake):
            return
        if drains:
            await drain(self._workspace)
        try:
            async with self._workspace.stalls.timeout(_ANSWER_SECONDS):
                agent = await self._wake()
                self._set(replace(self._state, is_held=is_hold))
                self._host.events.emit(MachinePausing(self._workspace))
                await agent.call(methods.PAUSE({"stops_timeouts": is_hold}))
        except (*GUEST_FAULTS, KeyvmError):
            # A guest must not be able to keep its machine running. Its memory still holds unsynced writes.
            _log.warning(
                "a guest did not sync its disk", extra={"fields": {"workspace_id": self._workspace.id}}
            )
        if isinstance(state := self._state, Awake):
            # The runtime has yet to pause a machine whose agent was never reached.
            self._host.events.emit(MachinePausing(self._workspace))
            self._set(Paused(state.machine, state.agent))

    async def freeze(self, *, drains: bool = True, is_hold: bool = False) -> None:
        """Pause the machine, and then stop its agent too, so that it uses no CPU."""
        await self.pause(drains=drains, is_hold=is_hold)
        if isinstance(state := self._state, Paused):
            self._set(Frozen(state.machine, state.agent))
            await self._freeze(state)
            faults.reach("guest.frozen")

    async def _freeze(self, state: WithProcess) -> None:
        if state.agent:
            state.agent.hold_writes()
        await state.machine.freeze()
        self._host.events.emit(MachineFroze(self._workspace))

    async def shrink(self) -> None:
        """Freeze the machine, and have it count only with the memory that it holds."""
        if (machine := self._workspace.machine) and not self.is_shrunk:
            await self.freeze()
            await shrinking.shrink(self._workspace, machine, self._host.admission)

    async def _pause_or_thaw(self) -> Paused:
        await self.pause()
        if not isinstance(state := self._state, WithProcess):
            raise refusals.not_running()
        if isinstance(state, Frozen):
            await self._thaw(state)
        self._set(paused := Paused(state.machine, await self._connect()))
        return paused

    async def fence(self) -> AgentConnection:
        """Pause the machine, and let only reads through to it until `unfence`."""
        paused = await self._pause_or_thaw()
        self._set(replace(paused, is_fenced=True))
        return paused.agent

    def unfence(self) -> None:
        if isinstance(state := self._state, Paused):
            self._set(replace(state, is_fenced=False))

    async def freeze_for_image(self) -> list[str]:
        """Freeze the machine, and return the open files that its memory image might not bring back."""
        await self.pause()
        machine = self._workspace.machine
        if not machine or self._workspace.can("saving_open_files"):
            await self.freeze()
            return []
        try:
            async with self._workspace.stalls.timeout(_PREPARING_SECONDS):
                answer = await (await self._pause_or_thaw()).agent.call(methods.PREPARE_TO_SAVE({}))
            return _AT_RISK.validate_python(answer.fields.get("at_risk"))
        except GUEST_FAULTS:
            return []
        finally:
            # A machine that was thawed, and whose agent could not be reached, still counts as frozen.
            await (self._freeze(self._state) if isinstance(self._state, Frozen) else self.freeze())

    async def write_image(self, *, force: bool = False) -> None:
        """Save a frozen machine, which ends its process."""
        if not isinstance(state := self._state, Frozen):
            return
        self._host.events.emit(MachineEnding(self._workspace))
        try:
            await state.machine.save(or_disk_alone=force)
        except CannotSaveError as error:
            self._set(replace(state, can_hibernate=False, can_suspend=False))
            raise NotSavableError(error.held) from error
        self._disconnect()
        self._set(Stopped(now()))
        shrinking.release(self._workspace, self._host.admission)

    async def save(self, *, force: bool = False, unless_at_risk: bool = False) -> None:
        """Write the machine's memory to its folder, and end its process.

        If its processes cannot be saved, the machine stays frozen and NotSavableError is raised. With
        `force`, they are given up instead. With `unless_at_risk`, the machine also stays frozen if its
        processes could be lost later, by what the host does to a mounted folder.
        """
        await self.close_reader()
        if not (machine := self._workspace.machine):
            return
        try:
            is_at_risk = await self.freeze_for_image()
            if is_at_risk and unless_at_risk and isinstance(state := self._state, Frozen):
                self._set(replace(state, can_hibernate=False))
            else:
                await self.write_image(force=force)
        except MachineError as error:
            if not await _has_died(machine):
                raise
            log_failure("saving a machine", error)
            await self.give_up_memory()

    async def hibernate(self) -> None:
        """Save the machine unless its processes could be lost, and make that durable in the background."""
        with contextlib.suppress(NotSavableError):
            await self.save(unless_at_risk=True)
        if not self._workspace.machine:
            self._host.tasks.spawn(_make_durable(self._workspace, self._host))
            # Whoever is waiting for this memory must not take it before the process has let it go.
            await self._workspace.runtime.settle(self._workspace.folder)

    async def copy_to(self, folder: Path, *, for_forks: bool = False, lasts: bool = True) -> None:
        """Fill a folder with a saved copy. The workspace is left as it was: awake, parked or suspended.

        Only a copy that `lasts` in this home is worth a restart of the machine, to share its disk.
        """
        await Copier(self._workspace, self, self._host).copy_to(folder, for_forks=for_forks, lasts=lasts)

    async def switch_off(self) -> None:
        """End the machine's process without saving its memory."""
        await self.close_reader()
        self._host.events.emit(MachineEnding(self._workspace))
        if machine := self._workspace.machine:
            self._disconnect()
            self._set(Stopped(now()))
            await machine.kill()
            faults.reach("machine.ended")
        shrinking.release(self._workspace, self._host.admission)

    async def give_up_memory(self) -> None:
        """End the machine and mark the workspace suspended, so that its resume can say what was lost."""
        workspace = self._workspace
        _log.warning("a machine's memory is lost", extra={"fields": {"workspace_id": workspace.id}})
        await self.switch_off()
        workspace.sessions.lose_all()
        if workspace.state == "running":
            self._enter("suspended")
            workspace.observe(suspend_requested_at=None, suspend_after_seconds=None)
            # Otherwise the next sweep stores it, and a daemon that starts before that finds the same.
            with contextlib.suppress(KeyvmError):
                await workspace.store_facts()

    def _disconnect(self) -> None:
        if agent := self._workspace.agent:
            agent.close()

    async def prepare_restore(self) -> None:
        """Let the runtime do ahead what it can of the next restore, and tidy the folder."""
        if isinstance(self._state, Stopped) and self._workspace.folder.exists():
            await self._workspace.runtime.stand_by(self._workspace.folder)
            self._host.tasks.spawn(self._workspace.runtime.tidy(self._workspace.folder))

    async def open_reader(self) -> AgentConnection:
        """Start a copy to read from. It is never woken, so its files stay as they were saved."""
        workspace = self._workspace
        if isinstance(state := self._state, Reading) and state.copys_agent.is_up:
            return state.copys_agent
        await self.close_reader()
        copy = None
        try:
            copy = await workspace.runtime.start_reader(workspace.folder)
            async with asyncio.timeout(_ANSWER_SECONDS):
                reading = Reading(copy, await AgentConnection.establish(copy))
        except (*GUEST_FAULTS, CannotRestoreError, MachineError) as error:
            if copy:
                await copy.kill()
            raise refusals.not_running("offline_unavailable") from error
        self._set(reading)
        workspace.activity.note_active()
        self._host.tasks.spawn(_close_reader_when_idle(workspace, reading))
        return reading.copys_agent

    async def close_reader(self) -> None:
        if isinstance(state := self._state, Reading):
            await drain(self._workspace)
            self._set(Stopped(now()))
            state.copys_agent.close()
            await state.copy.kill()


def _as_booted(record: WorkspaceRecord) -> WorkspaceRecord:
    applied = record.applied | {"mounts": mounts.generation_of(record)}
    return replace(record, attachments=attachments.attached(record), applied=applied)


async def _make_durable(workspace: WorkspaceController, host: Host) -> None:
    # The workspace may be deleted meanwhile.
    with contextlib.suppress(FileNotFoundError, MachineError):
        await host.backend.make_durable(workspace)
        await workspace.run(lambda turn: turn.machine.prepare_restore())


async def _watch_for_exit(workspace: WorkspaceController, machine: Machine) -> None:
    async def note_death(turn: Turn) -> None:
        if workspace.machine is machine:
            await turn.machine.give_up_memory()

    await machine.wait_for_exit()
    if workspace.machine is machine:
        await workspace.run(note_death)


async def _close_reader_when_idle(workspace: WorkspaceController, reading: Reading) -> None:
    async def close(turn: Turn) -> None:
        if workspace.machine_state is reading:
            await turn.machine.close_reader()

    activity = workspace.activity
    while workspace.machine_state is reading:
        await asyncio.sleep(_READER_IDLE_SECONDS / 4)
        if not activity.calls and time.monotonic() > activity.last_active + _READER_IDLE_SECONDS:
            await workspace.run(close)


async def drain(workspace: WorkspaceController) -> None:
    """Let uploads and downloads finish, since one that is cut has to start again."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            await workspace.activity.transfers.wait_until_empty()


async def _has_died(machine: Machine) -> bool:
    """Tell whether the process is gone, after a short wait, since its sockets close first."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(2):
            await machine.wait_for_exit()
            return True
    return False
