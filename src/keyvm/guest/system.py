"""What the agent needs from the kernel under it."""

from typing import Protocol

from keyvm.guest.file_events import FileEvents
from keyvm.guest.mounts import Mounts
from keyvm.guest.network.service import Network
from keyvm.guest.process_groups import Supervisor
from keyvm.guest.processes import Processes
from keyvm.guest.terminal import Terminal
from keyvm.protocol.messages import Fields

AGENT_ROOT = "/run/keyvm/agent"


class System(Protocol):
    supervisor: Supervisor
    processes: Processes
    mounts: Mounts
    file_events: FileEvents
    terminal: type[Terminal]

    def wake(self, time_ns: int, entropy: bytes, network: Network) -> None:
        """Put right what time away or a restore has left stale."""

    def use_hardware(self, cpus: int) -> None:
        """Take up a disk that has grown, and use this many processors."""

    async def prepare_to_save(self) -> list[Fields]:
        """Return the pid, command and path of each file that a restore could miss. Call it while paused."""


def own_program(name: str) -> list[str]:
    """Return the command line of a program of the agent's own, which uses none of the user's libraries."""
    return [f"{AGENT_ROOT}/loader", "--library-path", f"{AGENT_ROOT}/lib", f"{AGENT_ROOT}/usr/bin/{name}"]
