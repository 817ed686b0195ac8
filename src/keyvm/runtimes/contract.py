"""The interface of every runtime. A machine is a folder, and may also be running or have a memory image."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from keyvm.runtimes.host.cgroups import Limits
from keyvm.runtimes.images.bases import Base, Layers, Software
from keyvm.runtimes.images.store import Report

# Copying a smaller disk takes no longer than preparing to copy it early.
WORTH_COPYING_EARLY_BYTES = 64 << 20


@dataclass(frozen=True)
class Shape:
    cpus: int = min(2, os.cpu_count() or 1)
    memory_mib: int = 2048
    disk_gib: int = 10
    shares_folders: bool = False


@dataclass(frozen=True)
class Blueprint:
    """A blueprint says what a machine is made of. It names images by their folders in the image store."""

    tools: str
    boot: str
    base: str
    cpus: int
    memory_mib: int
    disk_gib: int
    # This says whether the machine has the device that host folders pass through.
    shares_folders: bool
    # Commands run with this uid and gid, which the files in host folders have too.
    owner: tuple[int, int]
    # This much memory can be plugged in beside `memory_mib`.
    growth_mib: int = 0
    # This is the most memory that the machine has had since it booted, if that exceeds `memory_mib`.
    most_mib: int = 0

    @property
    def limits(self) -> Limits:
        return Limits(self.cpus, max(self.memory_mib, self.most_mib))


def plan(base: Base, shape: Shape, tools: str, boot: str, root: str) -> Blueprint:
    uid, gid = base.defaults["owner"]
    return Blueprint(
        tools, boot, root, shape.cpus, shape.memory_mib, shape.disk_gib, shape.shares_folders, (uid, gid)
    )


@dataclass(frozen=True)
class Share:
    path: Path
    read_only: bool
    # A missing folder is served as an empty one.
    is_present: bool
    # This marks a folder of the home, such as a volume, to which no rule about host paths applies.
    is_own: bool = False
    # While this file exists, nothing can be added to the folder.
    full_mark: Path | None = None
    # The remaining fields apply to a host folder, and come from its mount.
    guest_path: str = ""
    hide: tuple[str, ...] = ()
    private: tuple[str, ...] = ()
    protect: bool = False


@dataclass(frozen=True)
class Shares:
    """These are the folders that a machine shares with the host, and the settings of their mount guard."""

    folders: tuple[Share, ...] = ()
    # The guest cannot read these absolute paths of the host.
    hidden: Sequence[str] = ()
    # Mount guards keep what they know about repositories in this folder.
    state: Path | None = None
    # The mount guard writes to this file why it has refused something.
    remarks: Path | None = None

    @property
    def digest_of_rules(self) -> str:
        """Return a hash of the rules, or "" if there are none. A machine must restart when it changes."""
        rules = [
            (share.hide, share.private)
            for share in self.folders
            if share.hide or share.private or share.protect
        ]
        return hashlib.sha256(repr(rules).encode()).hexdigest()[:16] if rules else ""


NO_SHARES = Shares()


@dataclass(frozen=True)
class Accelerator:
    name: str
    reason: str


class MachineError(Exception):
    """The machine's process did not do what was asked."""


@dataclass(frozen=True)
class HeldFile:
    """A process of the guest uses this file, and a memory image could not give it back to the process."""

    pid: int
    command: str
    path: str


@dataclass(frozen=True)
class MemoryLoss:
    """This says why a saved machine has only its disk, and names the first few files that caused it."""

    reason: str
    held: tuple[HeldFile, ...] = ()


class CannotSaveError(MachineError):
    """The guest's processes hold something just now that cannot go into a memory image.

    `held` names the first few such files, and is empty if the runtime could not find them.
    """

    def __init__(self, message: str, held: Sequence[HeldFile] = ()) -> None:
        super().__init__(message)
        self.held = tuple(held)


class CannotRestoreError(Exception):
    """The memory image is missing or unusable. The disk is untouched, so the machine can boot.

    If files that processes used are the cause, `held` names the first few.
    """

    def __init__(self, reason: str, held: Sequence[HeldFile] = ()) -> None:
        super().__init__(reason)
        self.reason = reason
        self.held = tuple(held)


class Machine(Protocol):
    """A machine runs in a process that outlives the daemon. Its methods raise MachineError."""

    @property
    def pid(self) -> int | None:
        """Return the id of the process that, with its descendants, does all of the machine's work."""

    async def connect(self, protocol: asyncio.BaseProtocol) -> None:
        """Give the protocol a new byte stream to the agent. Close the previous one first."""

    def serves(self, shares: Shares) -> bool:
        """Tell whether the machine has these folders and rules. It blocks, since it looks at the folders.

        A folder that the host has moved, deleted or made again is served only after a restore.
        """

    async def freeze(self) -> None:
        """Stop the machine, so that it uses no CPU until `thaw`. Repeating either call is harmless."""

    async def thaw(self) -> None: ...

    async def save(self, *, or_disk_alone: bool = False) -> str | None:
        """Write a memory image to the folder and end the process. A failure leaves the machine frozen.

        With `or_disk_alone`, give up the memory in place of raising CannotSaveError, and return why.
        """

    async def copy_to(self, folder: Path) -> tuple[HeldFile, ...]:
        """Fill an empty folder with a saved copy, and leave the machine frozen.

        Where `save` would raise CannotSaveError, copy only the disk, and return the error's `held`.
        """

    async def is_quicker_saved(self) -> bool:
        """Tell whether `save` and `clone` would share memory that `copy_to` must copy. Freeze it first."""

    def held_mib(self) -> int:
        """Return how much of the host's memory the machine holds. It blocks, and raises OSError."""

    async def set_memory(self, mib: int) -> int:
        """Change the running machine's memory, and return the size that it reached. Needs `live_memory`."""

    async def grow_disk(self, gib: int) -> None:
        """Enlarge the running machine's disk. This needs the ability `disk_growth`."""

    async def kill(self) -> None:
        """End the machine's process if it is alive, and wait until it has gone."""

    async def wait_for_exit(self) -> None: ...

    async def detach(self) -> None:
        """Close the daemon's connections to the machine, and leave it running."""

    async def diagnose(self) -> str:
        """Return the machine's console output or log, to explain a failure."""


@runtime_checkable
class CopiesEarly(Protocol):
    """Such a machine can do part of a copy's work while it runs."""

    def copying_early(self, folder: Path) -> AbstractAsyncContextManager[None]:
        """Begin to fill an empty folder. Freeze the machine in the block, then `copy_to` or `clone` it."""


class GrowthLimit(Protocol):
    """A machine that has a limit is stopped if the daemon dies, until the next one adopts it."""

    def enforce(self, margin_mib: int) -> None:
        """Stop the machine when it comes this near to the limit, until the next of these calls."""

    def allow(self, mib: int) -> None:
        """Stop the machine at the limit, but not before it holds this much more than it does now."""

    def relax(self) -> None:
        """Do not stop the machine, in which no process of the user's should be running."""

    def close(self) -> None: ...


class GrowthListener(NamedTuple):
    on_stopped: Callable[[], object]
    # The machine grew on where it should have stood still until the host had no memory left, and was killed.
    on_ended: Callable[[], object]


@runtime_checkable
class LimitsGrowth(Protocol):
    """Such a machine's runtime has the ability `growth_limit`."""

    def limit_growth(self, mib: int, listener: GrowthListener) -> GrowthLimit:
        """Return a limit that lies this far above the memory that the machine holds now."""


@runtime_checkable
class Unprioritized(Protocol):
    """The agent of such a machine gets no more CPU time than any other process in it."""

    async def signal_guest(self, number: int, *, only_agent: bool = False) -> None:
        """Send a signal to every process in the guest, or to the agent alone, however busy the guest is."""


class Images(Protocol):
    """A runtime's source of bases builds or pulls each one at its first use."""

    async def agent(self, report: Report) -> Path: ...

    def built_template(self, software: Software) -> Path | None:
        """Return a built-in template's folder, if it has been built."""

    async def template(self, software: Software, report: Report) -> Base: ...

    async def image(self, reference: str, report: Report) -> Base: ...

    async def stack(self, base: Base, layers: Layers, report: Report) -> Base:
        """Put layers on a base, and return the result as a new base. This needs the ability `layers`."""


class Runtime(Protocol):
    name: str

    @property
    def images(self) -> Images: ...

    async def probe(self, report: Report) -> Accelerator:
        """Return how guests run on this host. Raises MachineError if they cannot."""

    async def blueprint(self, base: Base, shape: Shape, report: Report) -> Blueprint: ...

    async def fingerprint(self, blueprint: Blueprint) -> str:
        """Return a hash that changes whenever an image of this blueprint would no longer restore here."""

    async def create(self, folder: Path, blueprint: Blueprint) -> None:
        """Fill an empty folder with a machine that has never run."""

    async def clone(self, source: Path, folder: Path) -> None:
        """Fill an empty folder with a copy of a machine that is not running, its image included."""

    def can_share_disk(self, folder: Path) -> bool:
        """Tell whether saving the machine for `share_disk` is quicker than copying its disk."""

    async def share_disk(self, folder: Path) -> None:
        """Prepare a machine that is not running, so that its clones share its disk and copy none of it."""

    async def tidy(self, folder: Path) -> None:
        """Free the space that a saved machine wastes. Give up if anything else needs the folder meanwhile."""

    async def instantiate(self, template: Path, folder: Path) -> None:
        """Fill an empty folder with a copy of a machine that was kept as a template."""

    async def boot(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        """Start the machine from its disk, and drop any memory image."""

    async def restore(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        """Continue from the memory image, which is used up. Raises CannotRestoreError."""

    async def stand_by(self, folder: Path) -> None:
        """Prepare the next restore ahead of time, if the operator has asked for that."""

    async def start_reader(self, folder: Path) -> Machine:
        """Run a throwaway copy of the saved machine, which changes nothing in the folder.

        Kill it before the folder changes. Raises CannotRestoreError, also if the machine shares folders.
        """

    async def adopt(self, folder: Path) -> Machine | None:
        """Return the machine that an earlier daemon left running or frozen there. End any other process."""

    def blueprint_of(self, folder: Path) -> Blueprint: ...

    def mib_to_start(self, folder: Path) -> int | None:
        """Estimate what the machine will hold once it has started, or return None if that is unknown."""

    def ctime_in_base(self, base: str, path: bytes) -> int | None:
        """Return the ctime, in nanoseconds, that a file of the base has in a guest until it is touched."""

    async def reshape(self, folder: Path, shape: Shape) -> None:
        """Give the machine this shape, apart from the disk's size. The caller must boot it next."""

    def drop_memory(self, folder: Path, why: str) -> None:
        """Void the image of a machine that is not running, so that a restore is refused with this reason."""

    def memory_loss(self, folder: Path) -> MemoryLoss | None:
        """Return why the last `save`, `copy_to`, `clone` or `drop_memory` left no image in the folder."""

    async def measure(self, folder: Path) -> int:
        """Return the bytes that the machine takes on the host's disk."""

    async def upgrade(self, folder: Path, report: Report) -> None:
        """Give a machine that is not running today's agent and tools, in place of its memory image."""

    async def settle(self, folder: Path) -> None:
        """Wait until all of a machine that is not running is in its folder, which may then be moved."""

    def is_saved(self, folder: Path) -> bool: ...

    def is_durable(self, folder: Path) -> bool: ...

    async def sync_disk(self, folder: Path) -> None:
        """Make enough of the folder survive a power cut that it can boot."""

    async def make_durable(self, folder: Path) -> bool:
        """Make the folder survive a power cut. Return False if its image was used up before that was done."""

    async def compress(self, folder: Path) -> None:
        """Compress a durable image. Give up if anything else needs the folder meanwhile."""

    async def make_portable(self, folder: Path) -> None:
        """Leave only files that the user can copy. This needs `movable_home`, and a stopped machine."""

    async def share_files(self, folder: Path, earlier: Path) -> None:
        """Let a copy share what it can with an earlier one. Afterwards both can only be cloned or removed."""

    async def remove(self, folder: Path) -> None:
        """Delete a machine that is not running."""

    async def keep_as_template(self, folder: Path) -> None:
        """Make a saved machine durable and fit for the cache. Afterwards it can only be cloned."""

    async def close(self) -> None:
        """Delete what no machine needs any more."""
