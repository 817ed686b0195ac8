"""Frozen machines like the last new workspace's, which wait to become the next."""

import asyncio
import contextlib
from dataclasses import replace

from keyvm.errors import KeyvmError
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, WorkspaceRecord
from keyvm.templates import services
from keyvm.templates.catalog import Catalog
from keyvm.templates.snapshots import warm_up_command
from keyvm.workspaces.config.records import configured_like
from keyvm.workspaces.config.shapes import Size, shares_folders
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.machine.driver import Power
from keyvm.workspaces.machine.egress import Egress
from keyvm.workspaces.refusals import GUEST_FAULTS
from keyvm.workspaces.requests.lifecycle import Decision, Lifecycle
from keyvm.workspaces.requests.receipts import Attempt, Outcome
from keyvm.workspaces.scratch.machines import Scratch

# So that the next machine does not take a processor from the one that has just been given out.
_DELAY_SECONDS = 1
_ANSWER_SECONDS = 120
_OF_THE_MACHINE = ("id", "runtime", "defaults", "base", "applied")


def _kind(record: WorkspaceRecord) -> object:
    return record.template, record.template_version, Size.of(record)


class Pool:
    def __init__(
        self,
        size: int,
        store: Store,
        catalog: Catalog,
        egress: Egress,
        power: Power,
        lifecycle: Lifecycle,
        scratch: Scratch,
    ) -> None:
        self._size = size
        self._store = store
        self._catalog = catalog
        self._egress = egress
        self._power = power
        self._lifecycle = lifecycle
        self._scratch = scratch
        self._spares: list[Workspace] = []
        self._model: WorkspaceRecord | None = None
        self._filling: asyncio.Task[None] | None = None

    def _can_stand_for(self, record: WorkspaceRecord) -> bool:
        """An image's tag may move, and folders and initialized services come with a machine's start."""
        version = self._catalog.version_of(record)
        is_special = record.image or shares_folders(record) or version.immutable_paths
        return record.mode == "processful" and not is_special and not services.captured(version.settings)

    async def open(self, record: WorkspaceRecord, attempt: Attempt | None) -> Outcome | None:
        """Open a workspace with this new record's content, and with the id and the machine of a spare."""
        if not self._size or not self._can_stand_for(record):
            return None
        self._model = configured_like(record, "")
        if not self._filling or self._filling.done():
            self._filling = self._scratch.spawn(self._fill())
        spare = next(
            (one for one in self._spares if one.machine and _kind(one.record) == _kind(record)), None
        )
        if not spare:
            return None
        self._spares.remove(spare)
        self._power.admission.on_change(spare)

        def edit(own: WorkspaceRecord) -> WorkspaceRecord:
            return replace(record, **{name: getattr(own, name) for name in _OF_THE_MACHINE})

        def hand_over() -> None:
            spare.is_spare = False
            self._egress.on_policy_change(spare)

        def decide(own: WorkspaceRecord) -> Decision:
            return Decision(edit(own), OperationRecord(workspace_id=own.id, kind="open"), on_stored=hand_over)

        try:
            return await self._lifecycle.request(spare, attempt, decide, created=True)
        except KeyvmError:
            self._spares.append(spare)
            raise

    async def _fill(self) -> None:
        await asyncio.sleep(_DELAY_SECONDS)
        with contextlib.suppress(KeyvmError, *GUEST_FAULTS):
            while model := self._model:
                if unfit := [
                    one for one in self._spares if _kind(one.record) != _kind(model) or not one.machine
                ]:
                    await self.give_up(unfit[0])
                elif len(self._spares) < self._size and self._power.admission.has_room(model.memory_mib):
                    await self._add(configured_like(model, ""))
                else:
                    return

    async def _add(self, record: WorkspaceRecord) -> None:
        spare = self._scratch.load(replace(record, secrets=[], inputs={}))
        spare.is_spare = True
        try:
            await self._scratch.open(spare, None)
            async with spare.lock, asyncio.timeout(_ANSWER_SECONDS):
                await (await self._power.wake(spare)).call("exec.run", warm_up_command("-pool"))
                await self._power.freeze(spare)
            await self._store.delete_all(OperationRecord, workspace_id=spare.id)
        except BaseException:
            await self._scratch.discard(spare)
            raise
        self._spares.append(spare)

    async def give_up(self, workspace: Workspace) -> None:
        if workspace in self._spares:
            self._spares.remove(workspace)
            await self._scratch.discard(workspace)

    async def empty(self) -> None:
        self._size = 0
        while self._spares:
            await self.give_up(self._spares[0])
