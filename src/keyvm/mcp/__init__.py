"""The MCP server of the workspace tools, and in `shell` the shell server. Both are clients of /v1."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keyvm.mcp.config import Config, load_config
    from keyvm.mcp.server import create_server

__all__ = ["Config", "create_server", "load_config"]

if not TYPE_CHECKING:
    # A coding agent runs the shell's hook before each tool call, and the MCP SDK takes a second to import.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'keyvm.mcp' has no attribute {name!r}")
        module = "server" if name == "create_server" else "config"
        return getattr(importlib.import_module(f"keyvm.mcp.{module}"), name)
