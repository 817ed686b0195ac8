"""Requests to fork: into one key, or into many from one capture."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace

from keyvm.models.workspaces import ForkManyRequest, ForkOptions, ForkRequest
from keyvm.store.records import OperationRecord, WorkspaceRecord, new_id
from keyvm.workspaces import refusals
from keyvm.workspaces.checkpoints import Checkpoints
from keyvm.workspaces.config import shapes
from keyvm.workspaces.config.records import configured_like
from keyvm.workspaces.controller import Workspace
from keyvm.workspaces.operations.runner import OperationHandle, Operations
from keyvm.workspaces.registry import Registry
from keyvm.workspaces.requests.lifecycle import Decision, Lifecycle
from keyvm.workspaces.requests.receipts import Attempt, Outcome
from keyvm.workspaces.tasks import Tasks


class Forking:
    def __init__(
        self,
        registry: Registry,
        lifecycle: Lifecycle,
        operations: Operations,
        checkpoints: Checkpoints,
        tasks: Tasks,
        host_mib: int,
    ) -> None:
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

    async def fork(self, source: Workspace, request: ForkRequest, attempt: Attempt | None) -> Outcome:
        async with self._copies(source, [request.key], request) as (record,):
            return await self._lifecycle.create(self._registry.add(record), "fork", attempt)

    async def fork_many(
        self, source: Workspace, request: ForkManyRequest, attempt: Attempt | None
    ) -> Outcome:
        """The outcome is the capture. All of the copies are stored with it, or none."""
        async with self._copies(source, request.keys, request) as records:
            given = {"source_workspace_id": source.id, "checkpoint_id": (capture_id := new_id())}
            forks = [OperationRecord(workspace_id=record.id, kind="fork", input=given) for record in records]
            capture = OperationRecord(
                id=capture_id,
                workspace_id=source.id,
                kind="snapshot",
                input={"forks": [one.id for one in forks]},
            )
            copies = list(map(self._registry.add, records))

            def queue_forks() -> None:
                handles = list(map(OperationHandle, forks))
                for made, fork in zip(copies, handles, strict=True):
                    self._lifecycle.queue(made, fork)
                self._tasks.spawn(self._drop_capture(source, capture_id, handles))

            def decide(record: WorkspaceRecord) -> Decision:
                refusals.require_living(source)
                return Decision(record, capture, others=[*records, *forks], on_stored=queue_forks)

            try:
                with self._lifecycle.holding_slots(*copies):
                    return await self._lifecycle.request(source, attempt, decide)
            except Exception:
                for made in copies:
                    self._registry.discard(made)
                raise

    async def forks_of(self, capture: Outcome) -> list[Outcome]:
        assert capture.operation
        outcomes = []
        for operation_id in capture.operation.record.input["forks"]:
            fork = await self._operations.get(operation_id)
            assert fork
            made = await self._registry.look_at(capture.workspace.record.project_id, fork.record.workspace_id)
            outcomes.append(Outcome(made, fork, created=True))
        return outcomes

    async def _drop_capture(self, source: Workspace, capture_id: str, forks: list[OperationHandle]) -> None:
        """If the daemon dies first, it expires as any automatic checkpoint does."""
        for fork in forks:
            await fork.wait_for_end()
        async with source.lock:
            await self._checkpoints.drop(source, await self._checkpoints.find(source, capture_id))
