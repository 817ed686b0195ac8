"""Calls to the desktop's and the browser's helpers in a guest."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from keyvm.common.errors import KeyvmError
from keyvm.protocol.link import LinkDownError, StreamClosedError
from keyvm.protocol.messages import AnyRequest, Message
from keyvm.runtimes.connection import AgentConnection
from keyvm.workspaces.calls.access import ANSWER_SECONDS, Access
from keyvm.workspaces.controller import WorkspaceController
from keyvm.workspaces.desktop.installer import Installer

T = TypeVar("T")


def crashed(helper: str) -> KeyvmError:
    message = f"The {helper} crashed or was stopped during the call."
    hint = "Call again, which starts a new one."
    return KeyvmError("conflict", message, reason=f"{helper}_crashed", hint=hint)


class Helpers:
    def __init__(self, access: Access, installer: Installer) -> None:
        self._access = access
        self.installer = installer

    async def call(
        self,
        workspace: WorkspaceController,
        request: AnyRequest,
        read: Callable[[Message], T],
        waits: float = 0,
    ) -> T:
        async def ask(agent: AgentConnection) -> T:
            return read(await agent.call(request))

        return await self.talk(workspace, request.fields["helper"], ask, waits)

    async def talk(
        self,
        workspace: WorkspaceController,
        helper: str,
        converse: Callable[[AgentConnection], Awaitable[T]],
        waits: float,
    ) -> T:
        """Talk to a helper, and never try again, since a click or a visit may have had its effect."""
        try:
            async with (
                self.installer.providing(workspace, helper),
                self._access.agent(workspace, is_transfer=True) as agent,
            ):
                try:
                    async with asyncio.timeout(ANSWER_SECONDS + waits):
                        return await converse(agent)
                except StreamClosedError:
                    raise crashed(helper) from None
        except LinkDownError:
            raise KeyvmError(
                "conflict",
                "The workspace changed state during the call, some of which may have had its effect.",
                reason="outcome_unknown",
                hint="Look before you repeat it.",
            ) from None
