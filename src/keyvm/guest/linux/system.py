"""A real kernel does nearly everything by itself."""

import fcntl
import os
import resource
import struct
import time
from pathlib import Path

from keyvm.guest import libc
from keyvm.guest.file_events import FileEvents
from keyvm.guest.linux.boot import grow_root_disk
from keyvm.guest.linux.cgroups import KernelSupervisor
from keyvm.guest.linux.file_events import VirtiofsEvents
from keyvm.guest.linux.virtiofs import VirtiofsMounts
from keyvm.guest.mounts import Mounts
from keyvm.guest.network.service import Network
from keyvm.guest.process_groups import Supervisor
from keyvm.guest.processes import Processes
from keyvm.guest.terminal import Terminal
from keyvm.protocol.messages import Fields

_WHOLE_PROC = "/run/keyvm/proc"
_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


class Linux:
    terminal = Terminal

    def __init__(self, shares: list[str]) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 1 << 20))
        # A sandbox may mount /proc only while a whole one is in sight, and we cover its boot id.
        os.mkdir(_WHOLE_PROC)
        libc.mount("proc", _WHOLE_PROC, "proc")
        self.supervisor: Supervisor = KernelSupervisor()
        self.processes = Processes()
        self.mounts: Mounts = VirtiofsMounts(self.supervisor, shares)
        self.file_events: FileEvents = VirtiofsEvents(self.mounts)

    def wake(self, time_ns: int, entropy: bytes, network: Network) -> None:
        time.clock_settime_ns(time.CLOCK_REALTIME, time_ns)
        with open("/dev/urandom", "wb", buffering=0) as random:
            fcntl.ioctl(random, _RNDADDENTROPY, struct.pack("ii", len(entropy) * 8, len(entropy)) + entropy)
            fcntl.ioctl(random, _RNDRESEEDCRNG)

    def use_hardware(self, cpus: int) -> None:
        grow_root_disk()
        for switch in Path("/sys/devices/system/cpu").glob("cpu[1-9]*/online"):
            switch.write_text(str(int(int(switch.parent.name.removeprefix("cpu")) < cpus)))

    async def prepare_to_save(self) -> list[Fields]:
        return []
