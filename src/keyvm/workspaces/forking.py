"""Requests to fork: into one key, or into many from one capture."""

import contextlib
import copy
from collections.abc import AsyncIterator

from keyvm.models.workspaces import ForkManyRequest, ForkOptions, ForkRequest
from keyvm.store.database import Store
from keyvm.store.records import OperationRecord, Record, WorkspaceRecord
from keyvm.workspaces import refusals, shapes
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.lifecycle import Lifecycle
from keyvm.workspaces.operations import Operations
from keyvm.workspaces.receipts import Attempt, Outcome
from keyvm.workspaces.records import configured_like
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.tasks import Tasks
from keyvm.workspaces.workspace import Workspace


class Forking:
    def __init__(
        self,
        store: Store,
        registry: Registry,
        lifecycle: Lifecycle,
        operations: Operations,
        checkpoints: Checkpoints,
        tasks: Tasks,
        host_mib: int,
    ) -> None:
        self._store = store
        self._registry = registry
        self._lifecycle = lifecycle
        self._operations = operations
        self._checkpoints = checkpoints
        self._tasks = tasks
        self._host_mib = host_mib

    @contextlib.asynccontextmanager
    async def _copies(
        self, source: Workspace, keys: list[str], options: ForkOptions
    ) -> AsyncIterator[list[WorkspaceRecord]]:
        """Their records, not yet stored, with their keys held free."""
        shapes.check_keys(*keys)
        if len(set(keys)) < len(keys):
            raise shapes.invalid("keys", "key_repeated", "A key is given twice.", "Give each copy its own.")
        original = source.record
        size = shapes.resized(original, options.caps, self._host_mib)
        async with contextlib.AsyncExitStack() as held:
            for key in sorted(keys):
                await held.enter_async_context(self._lifecycle.lock((original.project_id, key)))
                if await self._lifecycle.is_taken(original.project_id, key):
                    raise shapes.key_in_use(key)
            refusals.require_living(source)
            self._lifecycle.limits.require_slots(original.project_id, len(keys))
            source.note_work()
            records = [configured_like(original, key) for key in keys]
            for record in records:
                size.store_in(record)
                record.forked_from, record.base = source.id, original.base
                record.startup = copy.deepcopy(original.startup)
                record.lifetime = options.lifetime or record.lifetime
                record.labels = record.labels if options.labels is None else dict(options.labels)
            yield records

    async def fork(self, source: Workspace, request: ForkRequest, attempt: Attempt | None) -> Outcome:
        async with self._copies(source, [request.key], request) as (record,):
            return await self._lifecycle.aim(self._registry.add(record), "fork", attempt, created=True)

    async def fork_many(
        self, source: Workspace, request: ForkManyRequest, attempt: Attempt | None
    ) -> Outcome:
        """The outcome is the capture. All of the copies are stored with it, or none."""
        async with self._copies(source, request.keys, request) as records:
            capture = OperationRecord(workspace_id=source.id, kind="snapshot")
            given = {"source_workspace_id": source.id, "checkpoint_id": capture.id}
            forks = [OperationRecord(workspace_id=record.id, kind="fork", input=given) for record in records]
            capture.input, outcome = {"forks": [fork.id for fork in forks]}, Outcome(source, capture)
            receipt: list[Record] = [attempt.receipt(outcome)] if attempt else []
            copies = list(map(self._registry.add, records))
            stored = self._store.save(*records, capture, *forks, *receipt)
            self._lifecycle.queue(source, capture, stored)
            for made, fork in zip(copies, forks, strict=True):
                self._lifecycle.queue(made, fork, stored)
            self._tasks.spawn(self._drop_capture(source, capture, forks))
            await stored
        return outcome

    async def forks_of(self, capture: Outcome) -> list[Outcome]:
        assert capture.operation
        outcomes = []
        for operation_id in capture.operation.input["forks"]:
            fork = await self._operations.get(operation_id)
            assert fork
            made = await self._registry.look_at(capture.workspace.record.project_id, fork.workspace_id)
            outcomes.append(Outcome(made, fork, created=True))
        return outcomes

    async def _drop_capture(
        self, source: Workspace, capture: OperationRecord, forks: list[OperationRecord]
    ) -> None:
        """If the daemon dies first, it expires as any automatic checkpoint does."""
        for operation in (capture, *forks):
            await self._operations.wait_for_end(operation, None)
        async with source.lock:
            await self._checkpoints.drop(source, await self._checkpoints.find(source, capture.id))
