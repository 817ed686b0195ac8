"""The events that the core emits. Billing, the monitors and a cluster's node subscribe to them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from keyvm.models.egress import Denial
from keyvm.runtimes.contract import Machine
from keyvm.store.records import OperationRecord, Record

if TYPE_CHECKING:
    from keyvm.workspaces.controller import WorkspaceController


@dataclass(frozen=True)
class WorkspaceEvent:
    workspace: "WorkspaceController"


class WorkspaceChanged(WorkspaceEvent):
    """The workspace's state or policies may have changed, and with them the time at which it should park."""


@dataclass(frozen=True)
class StateChanged(WorkspaceEvent):
    """The workspace has just entered another lifecycle state, or else has another residency."""

    is_of_lifecycle: bool


@dataclass(frozen=True)
class OperationEnded(WorkspaceEvent):
    operation: OperationRecord


@dataclass(frozen=True)
class ExecutionEnded(WorkspaceEvent):
    """A command has ended that ran in another machine on the workspace's behalf."""

    outcome: dict[str, object]


@dataclass(frozen=True)
class ConnectionDenied(WorkspaceEvent):
    denial: Denial


class WorkStarting(WorkspaceEvent):
    """A request is about to put the workspace to work."""


@dataclass(frozen=True)
class MachineStarted(WorkspaceEvent):
    """The workspace's machine has a process, which is new or was left by an earlier daemon."""

    machine: Machine


class MachineThawing(WorkspaceEvent):
    """The machine is about to run again, at first with only its agent."""


class MachineWaking(WorkspaceEvent):
    """The guest agent is about to be asked to let the user's processes run."""


class MachineWoke(WorkspaceEvent):
    """The processes in the workspace's machine run again."""


class MachinePausing(WorkspaceEvent):
    """The user's processes are about to be stopped, by the guest agent or else by the runtime."""


class MachineFroze(WorkspaceEvent):
    """The runtime has stopped everything in the machine, its agent too."""


class MachineEnding(WorkspaceEvent):
    """The process of the workspace's machine is about to end, and can still be measured."""


class MemoryChanged(WorkspaceEvent):
    """The memory that is set aside for the workspace has changed, or is about to count for someone else."""


class Deleted(WorkspaceEvent):
    """The workspace is gone for good."""


# The core waits for the listeners of the events below.


class Deleting(WorkspaceEvent):
    """The workspace is about to be deleted. Listeners remove what they keep for it."""


@dataclass(frozen=True)
class DiskReplacing(WorkspaceEvent):
    """A rollback or a reset is about to take effect. Listeners add the records that it makes void."""

    void: list[Record] = field(default_factory=list)


class EvictIfSpare(WorkspaceEvent):
    """Memory is short, and the workspace's machine should go if it only waits in the warm pool."""


class CountByUse(WorkspaceEvent):
    """Memory is still short, and the workspace should count with what it holds and some headroom."""


class FreezeIfIdle(WorkspaceEvent):
    """Memory is still short, and the workspace should freeze and count with no headroom, if it is idle."""


class EvictIfIdle(WorkspaceEvent):
    """Memory is short even so, and the workspace should hibernate if it is idle."""


class EvictIfHeld(WorkspaceEvent):
    """A held machine finds no room at all, and this workspace should hibernate if it is held too."""
