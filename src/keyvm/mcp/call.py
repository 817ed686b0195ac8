"""What a tool's handler works with: the client, and the workspace that the call names."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from cachetools import LRUCache
from mcp import types

from keyvm.client import AsyncClient, AsyncWorkspace, KeyvmError, Trace
from keyvm.common.errors import not_for_mode
from keyvm.mcp.config import Config
from keyvm.mcp.tool import Fields, Handler, Tool

_MAX_HANDLES = 1024


@dataclass
class Connection:
    """The state that calls share. Handles are kept by key so that their tool tokens are reused."""

    config: Config
    client: AsyncClient
    handles: LRUCache[str, AsyncWorkspace] = field(default_factory=lambda: LRUCache(_MAX_HANDLES))

    # The pinned workspace's mode when the tools were last listed.
    listed_mode: str | None = None
    # Whether the last list left out the desktop's tools, since no workspace had its desktop on.
    lacks_desktop_tools: bool = False

    def keep(self, workspace: AsyncWorkspace) -> AsyncWorkspace:
        self.handles[workspace.key] = workspace
        return workspace


@dataclass
class Call:
    connection: Connection
    named_key: str | None
    waited: Trace
    tool: Tool[Fields]
    # The MCP client, as it named itself.
    agent: types.Implementation | None
    started_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def client(self) -> AsyncClient:
        return self.connection.client

    @property
    def config(self) -> Config:
        return self.connection.config

    @property
    def key(self) -> str:
        assert self.named_key is not None, "the schema requires a key unless one is pinned"
        return self.named_key

    def require_mode(self, workspace: AsyncWorkspace) -> AsyncWorkspace:
        if workspace.view.mode not in self.tool.modes:
            raise not_for_mode(workspace.view.mode, self.tool.name)
        return workspace

    async def look_up(self) -> AsyncWorkspace:
        """Return the key's workspace, with a fresh view."""
        try:
            found = await self.client.get(self.key)
        except KeyvmError as error:
            if error.reason == "workspace_not_found":
                self.connection.handles.pop(self.key, None)
                error.details["hint"] = "Call workspace_open with this key first."
            raise
        kept = self.connection.handles.get(self.key)
        if kept and kept.id == found.id:
            kept.view = found.view
            return self.require_mode(kept)
        return self.require_mode(self.connection.keep(found))

    async def inside(self, work: Callable[[AsyncWorkspace], Awaitable[Fields]]) -> Fields:
        """Work in the key's workspace, which is created first if it is new."""
        if (kept := self.connection.handles.get(self.key)) and kept.view.mode in self.tool.modes:
            try:
                return await work(kept)
            except KeyvmError as error:
                if not await self._was_gone_already(kept, error):
                    raise
        try:
            workspace = await self.look_up()
        except KeyvmError as error:
            # A look into a mistyped key should not leave a workspace, unless the user has asked for that.
            creates = self.config.template or self.tool.effect != "reads"
            if error.reason != "workspace_not_found" or not creates:
                raise
            workspace = await self.client.open(self.key, template=self.config.template, mode=self.config.mode)
            self.require_mode(self.connection.keep(workspace))
            return await work(workspace) | ({"workspace_created": True} if workspace.created else {})
        if workspace.view.observed_state in ("creating", "starting") and workspace.view.active_operation:
            await self.client.wait_for_operation(workspace.view.active_operation.id)
        return await work(workspace)

    async def _was_gone_already(self, workspace: AsyncWorkspace, error: KeyvmError) -> bool:
        """Tell whether the delete came before this call. Work that it interrupted must not run again."""
        if error.reason not in ("workspace_deleted", "workspace_not_found"):
            return False
        self.connection.handles.pop(self.key, None)
        if error.reason == "workspace_not_found":
            return True
        deleted_at = (await workspace.refresh()).deleted_at
        return deleted_at is not None and deleted_at <= self.started_at


def in_workspace(work: Handler[Fields]) -> Handler[Fields]:
    """Give a handler the call's workspace, as `Call.inside` finds it, in place of the call."""

    @functools.wraps(work)
    async def handler(call: Call, **arguments: object) -> Fields:
        return await call.inside(lambda workspace: work(workspace, **arguments))

    return handler
