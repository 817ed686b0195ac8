"""Files and folders that recipes name by their content."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from keyvm.common.errors import KeyvmError
from keyvm.features.builds.archives import check_archive
from keyvm.models.recipes import MAX_UPLOAD_BYTES
from keyvm.models.templates import UploadRequest
from keyvm.store.blobs import Blobs
from keyvm.store.database import Store
from keyvm.store.records import UploadRecord
from keyvm.workspaces.machine.disk_space import require_disk_space


def _mismatch() -> KeyvmError:
    message = "The bytes do not have that size and SHA-256."
    hint = "Measure the file again, and upload it."
    return KeyvmError("validation_failed", message, reason="upload_digest_mismatch", hint=hint)


class Uploads:
    def __init__(self, store: Store, blobs: Blobs) -> None:
        self._store = store
        self._blobs = blobs

    async def find(self, organization_id: str, sha256: str, kind: str) -> UploadRecord | None:
        """Find the organization's own upload. Knowing a hash must not lead to others' content."""
        upload = await self._store.find_one(
            UploadRecord, organization_id=organization_id, sha256=sha256, kind=kind
        )
        is_kept = upload is not None and await asyncio.to_thread(self._blobs.use, sha256)
        return upload if is_kept else None

    async def has(self, organization_id: str, request: UploadRequest) -> bool:
        if request.size > MAX_UPLOAD_BYTES:
            message = f"An upload may have {MAX_UPLOAD_BYTES >> 30} GiB."
            raise KeyvmError(
                "validation_failed", message, reason="upload_too_large", hint="Download it in a step."
            )
        upload = await self.find(organization_id, request.sha256, request.kind)
        if upload and upload.size != request.size:
            raise _mismatch()
        return bool(upload)

    async def receive(
        self, organization_id: str, request: UploadRequest, content: AsyncIterator[bytes]
    ) -> None:
        with self._blobs.lease(), self._blobs.batch() as batch:
            with contextlib.closing(batch.draft()) as draft:
                async for chunk in content:
                    if draft.size + len(chunk) > request.size:
                        raise _mismatch()
                    require_disk_space(self._blobs.drafts)
                    await asyncio.to_thread(draft.write, chunk)
            if (draft.name, draft.size) != (request.sha256, request.size):
                raise _mismatch()
            if request.kind == "tar":
                await asyncio.to_thread(check_archive, draft.path)
            await asyncio.to_thread(batch.commit)
            if not await self.find(organization_id, request.sha256, request.kind):
                await self._store.save(UploadRecord(organization_id=organization_id, **request.model_dump()))
