"""gVisor takes its clock and randomness from the host. The rest of a kernel's work falls to the agent."""

import asyncio
import os
import signal

from keyvm.guest.file_events import FileEvents
from keyvm.guest.gvisor import held, stand_ins, tmp
from keyvm.guest.gvisor.file_events import GvisorEvents
from keyvm.guest.gvisor.sudo import Sudo
from keyvm.guest.gvisor.sudo_client import SIGNALS
from keyvm.guest.gvisor.supervisor import SignalSupervisor
from keyvm.guest.gvisor.terminal import GvisorTerminal
from keyvm.guest.mounts import Mounts
from keyvm.guest.network.service import Network
from keyvm.guest.process_groups import Supervisor
from keyvm.guest.processes import Processes
from keyvm.guest.terminal import Terminal
from keyvm.protocol.messages import Fields

_MAX_NAMED = 5


class _ExposedProcesses(Processes):
    """gVisor does not shield process 1 from signals."""

    def __init__(self) -> None:
        super().__init__()
        for number in (*SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGTSTP):
            signal.signal(number, lambda *_: None)

    def _after_spawn(self) -> None:
        # A user may signal any process that has their real uid.
        os.setresuid(0, -1, -1)
        self._real_user = None


class Gvisor:
    terminal: type[Terminal] = GvisorTerminal

    def __init__(self) -> None:
        self.supervisor: Supervisor = SignalSupervisor()
        self.processes: Processes = _ExposedProcesses()
        self.mounts = Mounts()
        self.file_events: FileEvents = GvisorEvents()
        self._sudo = Sudo(self.processes, self.supervisor)
        stand_ins.install_ss()
        os.makedirs("/run/lock", exist_ok=True)
        os.chmod("/run/lock", 0o1777)
        tmp.move_to_disk()

    def wake(self, time_ns: int, entropy: bytes, network: Network) -> None:
        # A restore keeps sockets but not firewall rules.
        network.capture()

    def use_hardware(self, cpus: int) -> None:
        """Do nothing, since gVisor can take up neither a larger disk nor more processors."""

    async def prepare_to_save(self) -> list[Fields]:
        return (await asyncio.to_thread(held.too_large_to_copy, self.mounts.roots))[:_MAX_NAMED]
