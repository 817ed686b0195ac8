"""An operation's record as it changes, and the means to wait for that."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Any

from keyvm.common.errors import KeyvmError
from keyvm.models.workspaces import Durability, OperationKind, OperationResult
from keyvm.store.records import OperationRecord, Record, WorkspaceRecord, now
from keyvm.workspaces import refusals
from keyvm.workspaces.backend import MovedError
from keyvm.workspaces.record import Change


class OperationHandle:
    def __init__(self, record: OperationRecord) -> None:
        self.record = record
        self.called_off = asyncio.Event()
        if record.input.get("called_off"):
            self.called_off.set()
        # A failure has made these records void, and they are deleted together with the operation's end.
        self.undone: list[Record] = []
        # Only an operation that this daemon runs can change here.
        self.is_live = False
        # This is set when another node of the cluster has taken over.
        self.moved: MovedError | None = None
        self._changed = asyncio.Event()

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def kind(self) -> OperationKind:
        return self.record.kind

    def show(self, record: OperationRecord) -> None:
        self.record = replace(record, updated_at=now())
        self._changed.set()
        self._changed = asyncio.Event()

    def report(self, doing: str) -> None:
        self.show(replace(self.record, state_reason=doing))

    def with_input(self, workspace_record: WorkspaceRecord, **more: object) -> Change:
        """Return the change that adds to the operation's input, for a daemon that has to run it again."""

        def extended() -> OperationRecord:
            return replace(self.record, input=self.record.input | more)

        return Change(workspace_record, [extended()], on_stored=lambda: self.show(extended()))

    def _is_over(self, durable: bool) -> bool:
        record = self.record
        return not self.is_live or bool(record.completed_at and not (durable and record.awaits_durability))

    async def wait_for_change(self, seconds: float | None) -> None:
        if not self._is_over(durable=True):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        if self.moved:
            raise MovedError(self.moved.node_id)

    async def wait_for_end(
        self, seconds: float | None = None, *, durable: bool = False, or_queue: bool = False
    ) -> None:
        """Wait for the end. With `or_queue`, also return while the operation waits for memory."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._is_over(durable):
                    if or_queue and self.record.state == "capacity_pending":
                        return
                    await self.wait_for_change(None)

    async def require_success(self) -> None:
        """Wait for the end, and raise the operation's error if it has one."""
        await self.wait_for_end()
        if self.record.error:
            raise refusals.failure_of(self.record.error)


def failed(operation: OperationRecord, error: KeyvmError) -> OperationRecord:
    described: dict[str, Any] = {
        "code": error.code,
        "message": error.message,
        "retryable": error.retryable,
        "details": error.details,
        "operation_id": operation.id,
    }
    return replace(
        operation,
        state="canceled" if isinstance(error, refusals.CanceledError) else "failed",
        error=described,
        state_reason=None,
        completed_at=now(),
        updated_at=now(),
    )


def succeeded(operation: OperationRecord, result: OperationResult) -> OperationRecord:
    if result.durable is not None:
        result.durability = Durability(state="durable", durable_at=now())
        if not result.durable:
            result.durability = Durability(state="pending")
    return replace(
        operation,
        state="succeeded",
        result=result.model_dump(mode="json", exclude_none=True),
        awaits_durability=result.durable is False,
        state_reason=None,
        completed_at=now(),
    )
