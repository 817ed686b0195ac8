"""The states of a workspace's machine. Each has only the fields that make sense in it."""

from dataclasses import dataclass
from datetime import datetime
from typing import assert_never

from keyvm.models.workspaces import Residency
from keyvm.runtimes.connection import AgentConnection
from keyvm.runtimes.contract import Machine
from keyvm.workspaces.config.shapes import Size


@dataclass(frozen=True)
class Stopped:
    """There is no process. The machine's folder, if it has one yet, is on this host."""

    since: datetime | None = None


@dataclass(frozen=True)
class Remote:
    """There is no process, and the machine's folder is in a cluster's bucket."""


@dataclass(frozen=True)
class Reading:
    """The machine is saved, and a throwaway copy of it answers reads."""

    copy: Machine
    copys_agent: AgentConnection


@dataclass(frozen=True)
class Restoring:
    """The machine is waiting for memory, or its process is being started."""


@dataclass(frozen=True)
class Frozen:
    """The machine has a process, which must be thawed and greeted before it takes a call."""

    machine: Machine
    agent: AgentConnection | None = None
    # Nothing changes in a frozen machine, so a save that has been ruled out is not tried before it wakes.
    can_hibernate: bool = True
    can_suspend: bool = True


@dataclass(frozen=True)
class Paused:
    """The agent runs, and the user's processes do not."""

    machine: Machine
    agent: AgentConnection
    # While a burst runs on a copy of it, the agent answers reads and every other call is refused.
    is_fenced: bool = False


@dataclass(frozen=True)
class Awake:
    machine: Machine
    agent: AgentConnection
    # This is the size that the agent was last told of.
    size: Size
    # The machine has outgrown its memory and is being paused, which can take until there is more.
    is_held: bool = False


WithProcess = Frozen | Paused | Awake
MachineState = Stopped | Remote | Reading | Restoring | WithProcess


def residency_of(state: MachineState) -> Residency:
    """Return the word with which the API shows this state."""
    match state:
        case Awake():
            return "frozen" if state.is_held else "resident"
        case Frozen() | Paused():
            return "frozen"
        case Restoring():
            return "restoring"
        case Stopped() | Remote() | Reading():
            return "hibernated"
        case _:
            assert_never(state)
