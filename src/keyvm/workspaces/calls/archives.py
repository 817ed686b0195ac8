"""Folders as tar archives. The daemon passes their bytes on, and reads none of them."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator

from keyvm.protocol import methods
from keyvm.protocol.link import StreamClosedError
from keyvm.protocol.messages import send
from keyvm.runtimes.connection import receive_answer
from keyvm.workspaces.calls.access import ANSWER_SECONDS, Access
from keyvm.workspaces.calls.files import guest_path
from keyvm.workspaces.controller import WorkspaceController

_CHUNK_BYTES = 256 * 1024


async def pack(access: Access, workspace: WorkspaceController, path: str) -> AsyncGenerator[bytes]:
    """Yield empty bytes once the guest has found the folder, and then the archive."""
    async with (
        access.agent(workspace, reads_only=True, is_transfer=True) as agent,
        agent.open_call(methods.FILES_ARCHIVE({"path": guest_path(agent, path)})) as stream,
    ):
        for number in itertools.count():
            async with asyncio.timeout(ANSWER_SECONDS):
                chunk = (await receive_answer(stream)).data
            if number and not chunk:
                return
            yield chunk


async def unpack(
    access: Access, workspace: WorkspaceController, path: str, archive: AsyncIterator[bytes]
) -> None:
    async with (
        access.agent(workspace, is_transfer=True) as agent,
        agent.open_call(methods.FILES_UNPACK({"path": guest_path(agent, path)})) as stream,
    ):
        # If the guest stops early, its answer says why.
        with contextlib.suppress(StreamClosedError):
            async for part in archive:
                for start in range(0, len(part), _CHUNK_BYTES):
                    async with asyncio.timeout(ANSWER_SECONDS):
                        await send(stream, {}, part[start : start + _CHUNK_BYTES])
            async with asyncio.timeout(ANSWER_SECONDS):
                await send(stream, {}, b"")
        async with asyncio.timeout(ANSWER_SECONDS):
            await receive_answer(stream)
