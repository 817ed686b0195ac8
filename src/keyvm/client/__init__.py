"""The Python client of the /v1 API."""

from keyvm.client.api import AsyncClient
from keyvm.client.blocking import Client, Workspace
from keyvm.client.config import ClientConfig
from keyvm.client.resources.commands import Completed
from keyvm.client.resources.files import FileContent
from keyvm.client.tracing import Trace, Wait, trace
from keyvm.client.workspace import AsyncWorkspace
from keyvm.common.errors import KeyvmError

__all__ = [
    "AsyncClient",
    "AsyncWorkspace",
    "Client",
    "ClientConfig",
    "Completed",
    "FileContent",
    "KeyvmError",
    "Trace",
    "Wait",
    "Workspace",
    "trace",
]
