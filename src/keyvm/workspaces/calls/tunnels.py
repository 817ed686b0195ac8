"""Connections to a port in a workspace. Here the server does the waking, even from a suspend."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from keyvm.common.errors import KeyvmError
from keyvm.models.ports import ListeningPorts
from keyvm.protocol import methods
from keyvm.protocol.desktop import VIEWER_PORTS
from keyvm.protocol.link import LinkDownError, Stream
from keyvm.runtimes.connection import receive_answer
from keyvm.workspaces import refusals
from keyvm.workspaces.calls.access import ANSWER_SECONDS, Access
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop.service import Desktop
from keyvm.workspaces.requests.lifecycle import Lifecycle

_WAKE_SECONDS = 120
_AFTER_DROP_SECONDS = 0.05


class Tunnels:
    def __init__(self, access: Access, lifecycle: Lifecycle, desktop: Desktop) -> None:
        self._desktop = desktop
        self._access = access
        self._lifecycle = lifecycle

    async def listening(self, workspace: WorkspaceController) -> ListeningPorts:
        return await self._access.call(workspace, methods.LISTENING({}), ListeningPorts)

    @contextlib.asynccontextmanager
    async def connect(
        self, workspace: WorkspaceController, port: int, *, resumes: bool = True
    ) -> AsyncIterator[Stream]:
        """Yield a stream to the port. The workspace stays awake inside the block."""
        give_up_at = time.monotonic() + _WAKE_SECONDS
        is_viewer = port in VIEWER_PORTS.values()
        if is_viewer:
            self._desktop.require_on(workspace)
        while True:
            if not resumes and workspace.state != "running":
                raise refusals.not_running()
            async with contextlib.AsyncExitStack() as held:
                try:
                    if is_viewer:
                        # A cold boot or a crash may have ended the viewer.
                        await self._desktop.open_viewer(workspace, port == VIEWER_PORTS[True])
                    agent = await held.enter_async_context(self._access.agent(workspace))
                    stream = await held.enter_async_context(agent.open_call(methods.CONNECT({"port": port})))
                    async with asyncio.timeout(ANSWER_SECONDS):
                        await receive_answer(stream)
                except (KeyvmError, LinkDownError) as error:
                    if time.monotonic() > give_up_at:
                        raise
                    if resumes or workspace.state == "running":
                        await self._overcome(workspace, error, give_up_at - time.monotonic())
                else:
                    stream.on_read = workspace.activity.count_sent
                    held.enter_context(workspace.activity.tunnels.add(None))
                    if is_viewer:
                        held.enter_context(workspace.activity.views.add(stream))
                    yield stream
                    return

    async def _overcome(
        self, workspace: WorkspaceController, obstacle: KeyvmError | LinkDownError, seconds: float
    ) -> None:
        if isinstance(obstacle, LinkDownError):
            await asyncio.sleep(_AFTER_DROP_SECONDS)
        elif obstacle.code == "workspace_not_running":
            try:
                failure = await self._lifecycle.ensure_running(workspace, seconds)
            except KeyvmError as refusal:
                await self._overcome(workspace, refusal, seconds)
                return
            if failure:
                raise KeyvmError("service_unavailable", failure.message, reason="wake_failed")
        elif obstacle.code == "quota_exceeded":
            await asyncio.sleep(obstacle.details["retry_after_seconds"])
        elif obstacle.code != "workspace_busy" and obstacle.reason != "host_capacity":
            raise obstacle
