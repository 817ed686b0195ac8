"""Files, from the host's side. Nothing here holds more than a chunk of one."""

import asyncio
import contextlib
import hashlib
import json
import posixpath
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TypeVar, cast

from pydantic import BaseModel, Field

from keyvm.common.errors import KeyvmError
from keyvm.models.files import (
    FileInfo,
    FolderReply,
    FolderRequest,
    GuestUser,
    Listing,
    MoveRequest,
    PatchReply,
    PatchRequest,
    Picture,
    SearchReply,
    SearchRequest,
    WriteReply,
)
from keyvm.protocol import methods
from keyvm.protocol.frames import ProtocolError
from keyvm.protocol.link import Stream, StreamClosedError
from keyvm.protocol.messages import AnyRequest, Request, send
from keyvm.protocol.paths import from_text, holds_mount
from keyvm.runtimes.connection import AgentConnection, receive_answer
from keyvm.workspaces.calls.access import ANSWER_SECONDS, Access
from keyvm.workspaces.config import attachments
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.machine.state import Reading

M = TypeVar("M", bound=BaseModel)
_CHUNK_BYTES = 256 * 1024
# Saved machines keep their agent. Earlier ones list each stray byte as a bare U+FFFD, and empty mounts.
_CAREFUL_SINCE = 3
_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}


class FileHead(BaseModel):
    size: int = Field(ge=0)
    length: int = Field(ge=0)
    revision: str | None = Field(pattern=r"^[0-9a-f]{64}$")
    served_from: str = "guest"


def checked_image(data: bytes, kind: str) -> bytes:
    if not data.startswith(_SIGNATURES.get(kind, ())):
        raise ProtocolError("an image that is none")
    return data


def served_from(workspace: WorkspaceController) -> str:
    return "disk" if isinstance(workspace.machine_state, Reading) or workspace.is_file_first else "guest"


def _add_key(method: str, fields: methods.FileChange, key: str | None, data: bytes = b"") -> None:
    """Give a change its idempotency key, so that the daemon can repeat it after a dropped link."""
    fingerprint = hashlib.sha256(json.dumps([method, fields]).encode() + data).hexdigest()
    fields["idempotency_key"] = key or str(uuid.uuid4())
    fields["fingerprint"] = fingerprint


def guest_path(agent: AgentConnection, text: str) -> str:
    """Return the path that a request spells, unless this agent lists other files under the same text."""
    if agent.agent_version < _CAREFUL_SINCE and "\ufffd" in text:
        raise KeyvmError(
            "conflict",
            f"This workspace's agent is too old to tell apart the files that it lists as {text}.",
            reason="ambiguous_name",
            hint="Reach the file with a command, or upgrade the workspace.",
        )
    return from_text(text)


def _addressed(agent: AgentConnection, request: Request[methods.File]) -> AnyRequest:
    return Request({**request.fields, "path": guest_path(agent, request.fields["path"])}, request.data)


async def _require_no_mount(agent: AgentConnection, workspace: WorkspaceController, path: str) -> None:
    """Refuse to delete a mount, which an earlier agent would do. This does not see through links."""
    record = workspace.record
    points = [one["guest_path"] for one in record.mounts]
    points += [one["mount_path"] for one in attachments.attached(record)]
    if points and agent.agent_version < _CAREFUL_SINCE:
        try:
            answer = await agent.call(methods.FILES_STAT({"path": path, "revision": False}))
        except KeyvmError:
            # The delete gives its own answer, which may be that of an earlier attempt.
            return
        folder = posixpath.normpath(FileInfo.model_validate(answer.fields).path)
        for point in points:
            if f"{point}/".startswith(f"{folder}/"):
                raise KeyvmError(**holds_mount(folder, point).fields)


def require_one_kind(request: PatchRequest) -> None:
    if (request.edits is None) == (request.content is None):
        raise KeyvmError(
            "validation_failed",
            "A patch has either edits or content.",
            reason="patch_invalid",
            hint="Send exactly one of them.",
        )


class Files:
    def __init__(self, access: Access) -> None:
        self._access = access

    async def _ask(
        self,
        workspace: WorkspaceController,
        request: Request[methods.File],
        reply: type[M],
        *,
        reads_only: bool = True,
    ) -> M:
        async def question(agent: AgentConnection) -> M:
            return reply.model_validate((await agent.call(_addressed(agent, request))).fields)

        return await self._access.ask(workspace, question, reads_only=reads_only)

    async def stat(self, workspace: WorkspaceController, path: str, revision: bool) -> FileInfo:
        return await self._ask(workspace, methods.FILES_STAT({"path": path, "revision": revision}), FileInfo)

    async def list(self, workspace: WorkspaceController, path: str, limit: int) -> Listing:
        return await self._ask(workspace, methods.FILES_LIST({"path": path, "limit": limit}), Listing)

    async def picture(self, workspace: WorkspaceController, path: str, max_edge: int) -> Picture:
        async def question(agent: AgentConnection) -> Picture:
            answer = await agent.call(
                _addressed(agent, methods.FILES_PICTURE({"path": path, "limit": max_edge}))
            )
            picture = Picture.model_validate(answer.fields | {"data": answer.data})
            checked_image(picture.data, picture.format)
            return picture

        return await self._access.ask(workspace, question, reads_only=True)

    async def search(self, workspace: WorkspaceController, request: SearchRequest) -> SearchReply:
        fields = cast(methods.Search, request.model_dump(exclude_none=True))
        return await self._ask(workspace, methods.FILES_SEARCH(fields), SearchReply)

    async def remove(
        self, workspace: WorkspaceController, path: str, recursive: bool, key: str | None
    ) -> None:
        async def remove(agent: AgentConnection) -> None:
            if recursive:
                await _require_no_mount(agent, workspace, path)
            await agent.call(_addressed(agent, methods.FILES_REMOVE(fields)))

        fields: methods.RemoveFile = {"path": path, "recursive": recursive}
        _add_key("remove", fields, key)
        await self._access.ask(workspace, remove)

    async def user(self, workspace: WorkspaceController, name: str) -> GuestUser:
        return await self._access.call(workspace, methods.USERS_GET({"name": name}), GuestUser)

    async def make_folder(
        self, workspace: WorkspaceController, request: FolderRequest, key: str | None
    ) -> FolderReply:
        fields = cast(methods.MakeFolder, request.model_dump(exclude_none=True))
        _add_key("make_folder", fields, key)
        return await self._ask(workspace, methods.FILES_MAKE_FOLDER(fields), FolderReply, reads_only=False)

    async def move(self, workspace: WorkspaceController, request: MoveRequest, key: str | None) -> FileInfo:
        fields = cast(methods.MoveFile, request.model_dump(exclude_none=True) | {"to": from_text(request.to)})
        _add_key("move", fields, key)
        return await self._ask(workspace, methods.FILES_MOVE(fields), FileInfo, reads_only=False)

    async def patch(
        self, workspace: WorkspaceController, request: PatchRequest, key: str | None
    ) -> PatchReply:
        require_one_kind(request)
        content = (request.content or "").encode()
        fields = cast(methods.PatchFile, request.model_dump(exclude={"content"}, exclude_none=True))
        _add_key("patch", fields, key, content)
        return await self._ask(workspace, methods.FILES_PATCH(fields, content), PatchReply, reads_only=False)

    async def read(
        self, workspace: WorkspaceController, path: str, offset: int, length: int | None
    ) -> AsyncGenerator[FileHead | bytes]:
        """Yield the file's head and then its bytes. Raise LinkDownError if the link drops."""
        request = methods.FILES_READ({"path": path, "offset": offset, "length": length})
        async with (
            self._access.agent(workspace, reads_only=True, is_transfer=True) as agent,
            agent.open_call(_addressed(agent, request)) as stream,
        ):
            async with asyncio.timeout(ANSWER_SECONDS):
                head = FileHead.model_validate((await receive_answer(stream)).fields)
            if length is not None and head.length > length:
                raise ProtocolError("more of a file than was asked for")
            yield head.model_copy(update={"served_from": served_from(workspace)})
            left = head.length
            while left:
                async with asyncio.timeout(ANSWER_SECONDS):
                    chunk = (await receive_answer(stream)).data
                if not 0 < len(chunk) <= left:
                    raise ProtocolError("a file that changed its size while it was read")
                left -= len(chunk)
                yield chunk

    async def write(
        self,
        workspace: WorkspaceController,
        path: str,
        content: AsyncIterator[bytes],
        *,
        mode: str | None,
        create_parents: bool,
        append: bool,
        key: str | None,
        owner: str | None = None,
    ) -> WriteReply:
        """Write a file. Raise LinkDownError if the link drops."""
        fields: methods.WriteFile = {
            "path": path,
            "mode": mode,
            "create_parents": create_parents,
            "append": append,
        }
        if owner:
            # An agent that would ignore the owner refuses this call.
            fields["owner"] = (await self.user(workspace, owner)).name
        _add_key("write", fields, key)
        async with (
            self._access.agent(workspace, is_transfer=True) as agent,
            agent.open_call(_addressed(agent, methods.FILES_WRITE(fields))) as stream,
        ):
            # If the guest refuses early, its answer says why.
            with contextlib.suppress(StreamClosedError):
                await _send_content(stream, content)
            async with asyncio.timeout(ANSWER_SECONDS):
                return WriteReply.model_validate((await receive_answer(stream)).fields)


async def _send_content(stream: Stream, content: AsyncIterator[bytes]) -> None:
    # The host hashes the content, which it does many times quicker than an emulated guest.
    digest = hashlib.sha256()
    async for part in content:
        digest.update(part)
        for start in range(0, len(part), _CHUNK_BYTES):
            async with asyncio.timeout(ANSWER_SECONDS):
                await send(stream, {}, part[start : start + _CHUNK_BYTES])
    async with asyncio.timeout(ANSWER_SECONDS):
        await send(stream, methods.EndOfContent(sha256=digest.hexdigest()))
