"""Requests to fork: into one key, or into many from one capture."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from keyvm.models.workspaces import ForkManyRequest, ForkOptions, ForkRequest
from keyvm.store.records import WorkspaceRecord, new_id
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config import shapes
from keyvm.workspaces.config.records import configured_like
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.operations.checkpoint import Checkpoint
from keyvm.workspaces.operations.fork import Fork
from keyvm.workspaces.operations.handle import OperationHandle
from keyvm.workspaces.operations.index import OperationIndex
from keyvm.workspaces.operations.runner import OperationRunner
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.dispatcher import Decision, Dispatcher
from keyvm.workspaces.requests.lifecycle import Lifecycle
from keyvm.workspaces.requests.limits import Limits
from keyvm.workspaces.requests.receipts import Attempt, Outcome
from keyvm.workspaces.tasks import Tasks


@dataclass
class ForkRequests:
    registry: Registry
    dispatcher: Dispatcher
    lifecycle: Lifecycle
    limits: Limits
    index: OperationIndex
    runner: OperationRunner
    checkpoints: Checkpoints
    tasks: Tasks
    host_mib: int

    @contextlib.asynccontextmanager
    async def _copies(
        self, source: WorkspaceController, keys: list[str], options: ForkOptions
    ) -> AsyncIterator[list[WorkspaceRecord]]:
        """Yield the copies' records, which are not stored yet, and keep their keys free meanwhile."""
        shapes.check_keys(*keys)
        if len(set(keys)) < len(keys):
            raise shapes.invalid("keys", "key_repeated", "A key is given twice.", "Give each copy its own.")
        original = source.record
        size = shapes.resized(original, options.caps, self.host_mib)
        async with contextlib.AsyncExitStack() as held:
            for key in sorted(keys):
                await held.enter_async_context(self.dispatcher.lock((original.project_id, key)))
                if await self.lifecycle.is_taken(original.project_id, key):
                    raise shapes.key_in_use(key)
            source.require_living()
            self.limits.require_slots(original.project_id, len(keys))
            source.note_work()
            original = source.record
            yield [
                replace(
                    size.applied_to(configured_like(original, key)),
                    forked_from=source.id,
                    base=original.base,
                    startup=original.startup,
                    lifetime=options.lifetime or original.lifetime,
                    labels=original.labels if options.labels is None else dict(options.labels),
                )
                for key in keys
            ]

    async def fork(
        self, source: WorkspaceController, request: ForkRequest, attempt: Attempt | None
    ) -> Outcome:
        async with self._copies(source, [request.key], request) as (record,):
            return await self.dispatcher.create(self.registry.add(record), Fork(source.id), attempt)

    async def fork_many(
        self, source: WorkspaceController, request: ForkManyRequest, attempt: Attempt | None
    ) -> Outcome:
        """Fork into many keys, and return the capture. All of the copies are stored with it, or none."""
        async with self._copies(source, request.keys, request) as records:
            capture_id = new_id()
            forks = {self.registry.add(record): Fork(source.id, capture_id) for record in records}
            handles = [OperationHandle(fork.to_record(copy.id)) for copy, fork in forks.items()]
            capture = Checkpoint(forks=[one.id for one in handles], id=capture_id)

            def queue_forks() -> None:
                for (copy, fork), handle in zip(forks.items(), handles, strict=True):
                    self.runner.submit(copy, fork, handle)
                self.tasks.spawn(self._drop_capture(source, capture_id, handles))

            def decide(record: WorkspaceRecord) -> Decision:
                source.require_living()
                others = [*records, *(one.record for one in handles)]
                return Decision(record, capture, others=others, on_stored=queue_forks)

            try:
                with self.dispatcher.holding_slots(*forks):
                    return await self.dispatcher.request(source, attempt, decide)
            except Exception:
                for made in forks:
                    self.registry.discard(made)
                raise

    async def forks_of(self, capture: Outcome) -> list[Outcome]:
        assert capture.operation
        outcomes = []
        for operation_id in capture.operation.record.input["forks"]:
            fork = await self.index.get(operation_id)
            assert fork
            made = await self.registry.look_at(capture.workspace.record.project_id, fork.record.workspace_id)
            outcomes.append(Outcome(made, fork, created=True))
        return outcomes

    async def _drop_capture(
        self, source: WorkspaceController, capture_id: str, forks: list[OperationHandle]
    ) -> None:
        """Delete the capture after its forks. If the daemon dies first, it expires by itself."""
        for fork in forks:
            await fork.wait_for_end()
        await self.checkpoints.delete(source, capture_id)
