"""The warm pool has frozen machines like the last new workspace's, which wait to become the next ones."""

import asyncio
import contextlib
from dataclasses import dataclass, field, replace

from keyvm.common.errors import KeyvmError
from keyvm.common.events import Events
from keyvm.resources.templates import services
from keyvm.resources.templates.catalog import Catalog
from keyvm.resources.templates.snapshots import warm_up_command
from keyvm.resources.templates.sources import Sources
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, WorkspaceRecord
from keyvm.workspaces.config.records import configured_like
from keyvm.workspaces.config.shapes import Size, shares_folders
from keyvm.workspaces.controller import SPARE_PREFIX, Turn, WorkspaceController
from keyvm.workspaces.events import EvictIfSpare, MemoryChanged
from keyvm.workspaces.machine.admission import Admission
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.machine.sizing import todays_agent
from keyvm.workspaces.operations.resume import Open
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.requests.dispatcher import Decision, Dispatcher
from keyvm.workspaces.requests.receipts import Attempt, Outcome
from keyvm.workspaces.scratch.machines import Scratch

# This delay keeps the next machine from taking a processor from the one that has just been given out.
_DELAY_SECONDS = 1
_ANSWER_SECONDS = 120
_UNUSED_SECONDS = 600
_OF_THE_MACHINE = ("id", "runtime", "defaults", "base", "applied")


def _kind(record: WorkspaceRecord) -> object:
    return record.template, record.template_version, Size.of(record), bool(record.computer_use)


@dataclass
class Pool:
    size: int
    # With this, the spares go when no new workspace has come for a while.
    expires: bool
    store: Store
    sources: Sources
    catalog: Catalog
    egress: Egress
    admission: Admission
    events: Events
    dispatcher: Dispatcher
    scratch: Scratch
    _spares: list[WorkspaceController] = field(default_factory=list)
    _model: WorkspaceRecord | None = None
    _filling: asyncio.Task[None] | None = None
    _expiring: asyncio.Task[None] | None = None

    def __post_init__(self) -> None:
        self.events.subscribe(EvictIfSpare, lambda event: self.give_up(event.workspace))

    def _can_stand_for(self, record: WorkspaceRecord) -> bool:
        """Tell whether a spare will do. An image's tag may move, and folders and services need a start."""
        version = self.catalog.version_of(record)
        is_special = record.image or shares_folders(record) or version.immutable_paths
        return record.mode == "processful" and not is_special and not services.captured(version.settings)

    async def open(self, record: WorkspaceRecord, attempt: Attempt | None) -> Outcome | None:
        """Open a workspace with this new record's content, and with the id and the machine of a spare."""
        if not self.size or not self._can_stand_for(record):
            return None
        self._model = configured_like(record, "")
        if not self._filling or self._filling.done():
            self._filling = self.scratch.spawn(self._fill())
        if self._expiring:
            self._expiring.cancel()
        if self.expires:
            self._expiring = self.scratch.spawn(self._expire())
        if not (spare := next((one for one in self._spares if self._fits(one, record)), None)):
            return None
        self._spares.remove(spare)
        self.events.emit(MemoryChanged(spare))

        def edit(own: WorkspaceRecord) -> WorkspaceRecord:
            return replace(record, **{name: getattr(own, name) for name in _OF_THE_MACHINE})

        def decide(own: WorkspaceRecord) -> Decision:
            return Decision(edit(own), Open(), on_stored=lambda: self.egress.on_policy_change(spare))

        try:
            return await self.dispatcher.request(spare, attempt, decide, created=True)
        except KeyvmError:
            self._spares.append(spare)
            raise

    def _fits(self, spare: WorkspaceController, record: WorkspaceRecord) -> bool:
        """Tell whether the spare is what a new machine would be. An update or a build may have come since."""
        if not spare.machine or _kind(spare.record) != _kind(record):
            return False
        version = self.catalog.version_of(record)
        has_todays_base = self.sources.is_current(spare.runtime, version, spare.record.base)
        return has_todays_base and spare.record.applied["agent"] == todays_agent(spare.home)

    async def _expire(self) -> None:
        await asyncio.sleep(_UNUSED_SECONDS)
        self._expiring = self._model = None
        while self._spares and not self._model:
            await self.give_up(self._spares[0])

    async def _fill(self) -> None:
        await asyncio.sleep(_DELAY_SECONDS)
        with contextlib.suppress(KeyvmError, *GUEST_FAULTS):
            while model := self._model:
                if unfit := [one for one in self._spares if not self._fits(one, model)]:
                    await self.give_up(unfit[0])
                elif len(self._spares) < self.size and self.admission.has_room(model.memory_mib):
                    await self._add(configured_like(model, ""))
                else:
                    return

    async def _add(self, record: WorkspaceRecord) -> None:
        async def warm_up(turn: Turn) -> None:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await (await turn.machine.wake()).call(warm_up_command("-pool"))
                await turn.machine.freeze()

        spare = self.scratch.load(replace(record, secrets=[], inputs={}), prefix=SPARE_PREFIX)
        try:
            await self.scratch.open(spare, None)
            await spare.run(warm_up)
            await self.store.delete_all(OperationRecord, workspace_id=spare.id)
        except BaseException:
            await self.scratch.discard(spare)
            raise
        self._spares.append(spare)
        if not self._model:
            await self.give_up(spare)

    async def give_up(self, workspace: WorkspaceController) -> None:
        if workspace in self._spares:
            self._spares.remove(workspace)
            await self.scratch.discard(workspace)

    async def empty(self) -> None:
        self.size = 0
        while self._spares:
            await self.give_up(self._spares[0])
