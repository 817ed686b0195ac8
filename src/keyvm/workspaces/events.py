"""The events that the core emits. Billing, the monitors and a cluster's node subscribe to them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from keyvm.runtimes.contract import Machine
from keyvm.store.records import Record

if TYPE_CHECKING:
    from keyvm.workspaces.controller import WorkspaceController


@dataclass(frozen=True)
class WorkspaceEvent:
    workspace: "WorkspaceController"


class WorkspaceChanged(WorkspaceEvent):
    """Its state or its policies may have changed, and with them the time at which it should park."""


class WorkStarting(WorkspaceEvent):
    """A request is about to put it to work."""


@dataclass(frozen=True)
class MachineStarted(WorkspaceEvent):
    """Its machine has a process, which is new or was left by an earlier daemon."""

    machine: Machine


class MachineWoke(WorkspaceEvent):
    """The processes in its machine run again."""


class MachineEnding(WorkspaceEvent):
    """Its machine's process is about to end, and can still be measured."""


class MemoryChanged(WorkspaceEvent):
    """The memory that is set aside for it has changed, or is about to count for someone else."""


class Deleted(WorkspaceEvent):
    """It is gone for good."""


# The core waits for the listeners of the events below.


class Deleting(WorkspaceEvent):
    """It is about to be deleted. Listeners remove what they keep for it."""


@dataclass(frozen=True)
class DiskReplacing(WorkspaceEvent):
    """A rollback or a reset is about to take effect. Listeners add the records that it makes void."""

    void: list[Record] = field(default_factory=list)


class EvictIfSpare(WorkspaceEvent):
    """Memory is short, and its machine should go if it only waits in the warm pool."""


class EvictIfIdle(WorkspaceEvent):
    """Memory is still short, and it should hibernate if it is idle."""
