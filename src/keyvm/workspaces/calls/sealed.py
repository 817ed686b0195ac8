"""Reading whole files from one suspended state of a workspace."""

import hashlib

from keyvm.common.errors import KeyvmError
from keyvm.models.files import (
    MAX_SEALED_BYTES,
    FileInfo,
    SealedFailure,
    SealedItem,
    SealedReply,
    SealedRequest,
)
from keyvm.protocol import methods
from keyvm.protocol.frames import ProtocolError
from keyvm.runtimes.connection import AgentConnection
from keyvm.workspaces.calls.access import Access
from keyvm.workspaces.calls.files import guest_path
from keyvm.workspaces.controller import WorkspaceController


def _generation(workspace: WorkspaceController, wanted: str | None) -> str:
    """Name the suspended state by its epoch, which is raised before any file can change."""
    if workspace.state != "suspended":
        hint = "Suspend it first, or read the files one by one."
        raise KeyvmError("conflict", "The workspace is not suspended.", reason="not_suspended", hint=hint)
    generation = f"{workspace.id}.{workspace.record.epoch}"
    if wanted not in (None, generation):
        message = "The workspace has run since that generation."
        hint = "Read all of the files again, without it."
        raise KeyvmError("conflict", message, reason="generation_changed", hint=hint)
    return generation


async def _read(agent: AgentConnection, index: int, path: str, limit: int) -> SealedItem:
    try:
        answer = await agent.call(methods.FILES_READ_WHOLE({"path": guest_path(agent, path), "limit": limit}))
    except KeyvmError as error:
        return SealedItem(index=index, path=path, error=SealedFailure(code=error.code, message=error.message))
    if len(answer.data) > limit:
        raise ProtocolError("more of a file than was asked for")
    content = {"size": len(answer.data), "revision": hashlib.sha256(answer.data).hexdigest()}
    return SealedItem(
        index=index, path=path, info=FileInfo.model_validate(answer.fields | content), data=answer.data
    )


async def read_sealed(access: Access, workspace: WorkspaceController, request: SealedRequest) -> SealedReply:
    generation = _generation(workspace, request.generation)

    async def question(agent: AgentConnection) -> SealedReply:
        items = []
        total = 0
        for index, path in enumerate(request.paths):
            items.append(await _read(agent, index, path, MAX_SEALED_BYTES - total))
            total += len(items[-1].data or b"")
        return SealedReply(
            generation=_generation(workspace, generation),
            epoch=workspace.record.epoch,
            returned_bytes=total,
            complete=not any(item.error for item in items),
            items=items,
        )

    return await access.ask(workspace, question, reads_only=True)
