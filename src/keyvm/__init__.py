"""A persistent Linux computer for every AI agent."""

# Importing it from typing would take longer than the rest of `keyvm --help`.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from keyvm.client import AsyncClient, AsyncWorkspace, Client, KeyvmError, Workspace, trace

__all__ = ["AsyncClient", "AsyncWorkspace", "Client", "KeyvmError", "Workspace", "trace"]

if not TYPE_CHECKING:
    # The daemon and the guest agent import this package too, and need no client.
    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(__import__("keyvm.client", fromlist=[name]), name)
        raise AttributeError(f"module 'keyvm' has no attribute {name!r}")
