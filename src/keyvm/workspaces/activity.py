"""What is going on in a workspace just now, and when it was last used."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, TypeVar

from keyvm.protocol.link import Stream
from keyvm.store.records import now

if TYPE_CHECKING:
    from keyvm.workspaces.controller import WorkspaceController

T = TypeVar("T")


class InProgress(list[T]):
    """This list has an entry for each thing of one kind that is under way."""

    _emptied: asyncio.Event | None = None
    _omitted = 0

    def __bool__(self) -> bool:
        return len(self) > self._omitted

    @contextlib.contextmanager
    def add(self, entry: T) -> Iterator[None]:
        self.append(entry)
        try:
            yield
        finally:
            self.remove(entry)
            if not self and self._emptied:
                self._emptied.set()

    @contextlib.contextmanager
    def omit_one(self) -> Iterator[None]:
        """During the block, do not count an entry that the caller has added, and may remove in it."""
        self._omitted += 1
        try:
            yield
        finally:
            self._omitted -= 1

    async def wait_until_empty(self) -> None:
        if self:
            self._emptied = self._emptied or asyncio.Event()
            self._emptied.clear()
            await self._emptied.wait()


class Activity:
    def __init__(self) -> None:
        # A workspace does not park during a call.
        self.calls = InProgress[None]()
        # A suspend gives uploads and downloads time to end.
        self.transfers = InProgress[None]()
        # These are connections to the workspace's ports.
        self.tunnels = InProgress[None]()
        # A delete waits for the copies that are being taken, and a stalled machine is lent memory for them.
        self.copies = InProgress[None]()
        # These requests will put the workspace to work once they are stored.
        self.starts = InProgress[None]()
        # These streams carry the workspace's screen to someone.
        self.views = InProgress[Stream]()
        # These scratch machines run a burst or an execution for the workspace.
        self.stand_ins: InProgress[WorkspaceController] = InProgress()
        # On the monotonic clock: the last call, command or wake, and the guest's last use of CPU or network.
        self.last_active = time.monotonic()
        self.last_work = 0.0
        self.last_call_at: datetime | None = None
        self._sent_bytes = 0

    @property
    def last_sign_of_life(self) -> float:
        return max(self.last_active, self.last_work)

    def note_active(self, seconds_ago: float = 0) -> None:
        self.last_active = max(self.last_active, time.monotonic() - seconds_ago)

    def note_call(self) -> None:
        self.note_active()
        self.last_call_at = now()

    def note_guest_work(self, seconds_ago: float) -> None:
        self.last_work = max(self.last_work, time.monotonic() - seconds_ago)

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Do not count a wake in this block as use, unless a call comes too."""
        last_active = self.last_active
        last_call_at = self.last_call_at
        yield
        if self.last_call_at == last_call_at:
            self.last_active = last_active

    def count_sent(self, size: int) -> None:
        self._sent_bytes += size

    def take_sent_bytes(self) -> int:
        """Return what the guest has sent to the network since this was last asked."""
        sent, self._sent_bytes = self._sent_bytes, 0
        return sent
