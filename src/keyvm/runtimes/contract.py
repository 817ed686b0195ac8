"""What every runtime does. A machine is a folder; it may also be running, or have a saved memory image."""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from keyvm.runtimes.host.cgroups import Limits
from keyvm.runtimes.images.bases import Base, Layers
from keyvm.runtimes.images.store import Report


@dataclass(frozen=True)
class Shape:
    cpus: int = min(2, os.cpu_count() or 1)
    memory_mib: int = 2048
    disk_gib: int = 10
    shares_folders: bool = False


@dataclass(frozen=True)
class Blueprint:
    """Images are named as they are in the home's image folder."""

    tools: str
    boot: str
    base: str
    cpus: int
    memory_mib: int
    disk_gib: int
    # Whether it has the device that host folders pass through.
    shares_folders: bool
    # The uid and gid of the user of commands, which the files in host folders have too.
    owner: tuple[int, int]
    # How much memory can be plugged in beside `memory_mib`.
    growth_mib: int = 0
    # The most memory that it has had since it booted, if that is more.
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
    # A folder of the home, such as a volume, to which no rule about host paths applies.
    is_own: bool = False
    # While this file exists, nothing can be added to the folder.
    full_mark: Path | None = None
    # The rest is for a host folder, and is as in its mount.
    guest_path: str = ""
    hide: tuple[str, ...] = ()
    private: tuple[str, ...] = ()
    protect: bool = False


@dataclass(frozen=True)
class Shares:
    """A machine's folders, with what their mount guard needs."""

    folders: tuple[Share, ...] = ()
    # The absolute paths of the host that the guest cannot read.
    hidden: Sequence[str] = ()
    # The folder in which mount guards keep what they know about repositories.
    state: Path | None = None
    # The file to which the mount guard writes why it has refused something.
    remarks: Path | None = None

    @property
    def digest_of_rules(self) -> str:
        """It changes when a running machine must start again to follow the rules, and is empty for none."""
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
    """A file that a process of the guest uses, and that a memory image could not give back to it."""

    pid: int
    command: str
    path: str


@dataclass(frozen=True)
class MemoryLoss:
    """Why a saved machine has its disk alone, and the first few files that were the cause, if any were."""

    reason: str
    held: tuple[HeldFile, ...] = ()


class CannotSaveError(MachineError):
    """What the guest's processes hold just now cannot go into a memory image.

    `held` names the first few, and is empty if the runtime could not find out.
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
    """A running machine. Its process outlives the daemon. Methods raise MachineError."""

    @property
    def pid(self) -> int | None:
        """Of the process that has all of its work in or under it."""

    async def connect(self, protocol: asyncio.BaseProtocol) -> None:
        """Give the protocol a new byte stream to the agent. Close the previous one first."""

    def serves(self, shares: Shares) -> bool:
        """False once a host folder has been moved, deleted or made again. A restore serves the new one."""

    async def freeze(self) -> None:
        """Use no CPU until `thaw`. Repeating either is harmless."""

    async def thaw(self) -> None: ...

    async def save(self, *, or_disk_alone: bool = False) -> str | None:
        """Leave a memory image in the folder and end the process. After a failure it is frozen.

        With `or_disk_alone`, it gives up the memory in place of raising CannotSaveError, and returns why.
        """

    async def copy_to(self, folder: Path) -> tuple[HeldFile, ...]:
        """Fill an empty folder with a saved copy. The machine is frozen afterwards.

        Where `save` would raise CannotSaveError, the copy gets the disk alone, and this returns its `held`.
        """

    async def is_quicker_saved(self) -> bool:
        """Of a frozen one: whether a `clone` after `save` would share memory that `copy_to` has to copy."""

    async def set_memory(self, mib: int) -> int:
        """With `live_memory`, while it runs. Returns what it has when it will go no further."""

    async def grow_disk(self, gib: int) -> None:
        """With `disk_growth`."""

    async def kill(self) -> None:
        """End the process, if it lives, and wait for that."""

    async def wait_for_exit(self) -> None: ...

    async def detach(self) -> None:
        """Let go of a machine that goes on running."""

    async def diagnose(self) -> str:
        """The end of its console and its log."""


@runtime_checkable
class Unprioritized(Protocol):
    """A machine whose agent gets no more time than any other of its processes."""

    async def signal_guest(self, number: int, *, only_agent: bool = False) -> None:
        """Every process in it, however busy it is."""


class Images(Protocol):
    """Each is built or pulled at first use."""

    async def template(self, name: str, packages: Sequence[str], report: Report) -> Base: ...

    async def image(self, reference: str, report: Report) -> Base: ...

    async def stack(self, base: Base, layers: Layers, report: Report) -> Base:
        """With `layers`: a new base in the home."""


class Runtime(Protocol):
    name: str

    @property
    def images(self) -> Images: ...

    async def probe(self, report: Report) -> Accelerator:
        """How guests run on this host. Raises MachineError if they cannot."""

    async def blueprint(self, base: Base, shape: Shape, report: Report) -> Blueprint: ...

    async def fingerprint(self, blueprint: Blueprint) -> str:
        """Changes whenever a memory image made from this blueprint would no longer restore here."""

    async def create(self, folder: Path, blueprint: Blueprint) -> None:
        """Fill an empty folder with a machine that has never run."""

    async def clone(self, source: Path, folder: Path) -> None:
        """Fill an empty folder with a copy of a machine that is not running, its image included."""

    async def instantiate(self, template: Path, folder: Path) -> None:
        """`clone`, of one that was kept as a template."""

    async def boot(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        """Start from the disk, dropping any memory image."""

    async def restore(self, folder: Path, shares: Shares = NO_SHARES) -> Machine:
        """Continue from the memory image, which is used up. Raises CannotRestoreError."""

    async def stand_by(self, folder: Path) -> None:
        """Do ahead what can be done of the next restore, if the operator has asked for that."""

    async def start_reader(self, folder: Path) -> Machine:
        """Run a throwaway copy of the image, changing nothing. Kill it before the folder changes.

        Raises CannotRestoreError, also for a machine that shares folders.
        """

    async def adopt(self, folder: Path) -> Machine | None:
        """The machine that an earlier daemon left running there, frozen or not. Ends any other process."""

    def blueprint_of(self, folder: Path) -> Blueprint: ...

    async def reshape(self, folder: Path, shape: Shape) -> None:
        """All but the disk, for the boot that follows at once."""

    def drop_memory(self, folder: Path, why: str) -> None:
        """Of a machine that is not running. Its next restore is refused, with this reason."""

    def memory_loss(self, folder: Path) -> MemoryLoss | None:
        """Returns why the last `save`, `copy_to`, `clone` or `drop_memory` left no image in the folder."""

    async def measure(self, folder: Path) -> int:
        """The bytes that it takes on the host's disk."""

    async def upgrade(self, folder: Path, report: Report) -> None:
        """Give a machine that is not running today's agent and tools, in place of its memory image."""

    async def settle(self, folder: Path) -> None:
        """Afterwards all of a machine that is not running is in its folder, which may then be moved."""

    def is_saved(self, folder: Path) -> bool: ...

    def is_durable(self, folder: Path) -> bool: ...

    async def sync_disk(self, folder: Path) -> None:
        """Make enough of the folder survive a power cut that it can boot."""

    async def make_durable(self, folder: Path) -> bool:
        """Make the folder survive a power cut. False if its image was used up before that was done."""

    async def compress(self, folder: Path) -> None:
        """A durable image, for as long as nothing else wants the folder."""

    async def make_portable(self, folder: Path) -> None:
        """With `movable_home`: leave only files that the user can copy. It must not be running."""

    async def remove(self, folder: Path) -> None:
        """Delete a machine that is not running."""

    async def keep_as_template(self, folder: Path) -> None:
        """Make a saved machine durable and fit for the cache. Afterwards it can only be cloned."""

    async def close(self) -> None:
        """Delete what no machine needs any more."""
