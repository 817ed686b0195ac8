"""Idempotency keys of lifecycle requests. A receipt is stored together with the intent that it records."""

import hashlib
from dataclasses import dataclass
from datetime import timedelta

from keyvm.store.database import Store
from keyvm.store.marks import Mark, key_reused
from keyvm.store.records import ReceiptRecord
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.operations.handle import OperationHandle

__all__ = ["RETENTION", "Attempt", "Mark", "Outcome"]
RETENTION = timedelta(hours=24)


@dataclass(frozen=True)
class Outcome:
    workspace: WorkspaceController
    operation: OperationHandle | None = None
    created: bool = False


@dataclass(frozen=True)
class Attempt:
    """An attempt is a request with an idempotency key, which may be sent again."""

    project_id: str
    key: str
    # This is a hash of the method, path and body.
    fingerprint: str

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.project_id} {self.key}".encode()).hexdigest()

    @property
    def mark(self) -> Mark:
        return Mark(self.id, self.fingerprint)

    def receipt(self, outcome: Outcome) -> ReceiptRecord:
        return ReceiptRecord(
            id=self.id,
            fingerprint=self.fingerprint,
            workspace_id=outcome.workspace.id,
            operation_id=outcome.operation.id if outcome.operation else None,
            created_workspace=outcome.created,
        )

    async def find_receipt(self, store: Store) -> ReceiptRecord | None:
        receipt = await store.find_one(ReceiptRecord, id=self.id)
        if receipt and receipt.fingerprint != self.fingerprint:
            raise key_reused()
        return receipt
