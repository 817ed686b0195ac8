"""Keeps the host's SSH agent on offer to the sandbox."""

import asyncio
import contextlib
import os

from keyvm.client import AsyncWorkspace, KeyvmError


class SshAgent:
    def __init__(self, workspace: AsyncWorkspace) -> None:
        self._workspace = workspace
        self._task: asyncio.Task[None] | None = None

    def offer(self) -> str | None:
        """Start forwarding, or start again after the daemon has stopped. Return why that cannot be done."""
        if not os.path.exists(path := os.environ.get("SSH_AUTH_SOCK", "")):
            return (
                "The host's SSH agent is not forwarded, because SSH_AUTH_SOCK names no socket. The user can "
                "start ssh-agent, run `keyvm init` again, and start the client again."
            )
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._forward(path))
        return None

    async def _forward(self, path: str) -> None:
        with contextlib.suppress(KeyvmError):
            await self._workspace.ports.forward_ssh_agent(path)

    def close(self) -> None:
        if self._task:
            self._task.cancel()
