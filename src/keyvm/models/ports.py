"""Ports of a workspace that have a URL."""

from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, Field

from keyvm.models.base import Reply, Request

MAX_PORTS = 32
# A forwarded SSH agent answers at this socket in the workspace.
SSH_AGENT_PATH = "/run/keyvm/ssh-agent"


def _own_path(path: str) -> str:
    if not path.startswith("/") or path[1:2] in ("/", "\\") or not path.isprintable():
        raise ValueError("write a path that begins with one slash, such as /docs?page=2")
    return path


class PortTokenRequest(Request):
    ttl_seconds: int = Field(3600, ge=60, le=86_400)


class Embed(Request):
    origins: list[Annotated[str, Field(max_length=200)]] = Field(
        max_length=1000, description="1 to 10, such as https://app.example.com"
    )


class LinkRequest(Request):
    ttl_seconds: int = Field(86_400, ge=60, le=604_800)
    path: Annotated[str, Field(max_length=2048), AfterValidator(_own_path)] = "/"
    embed: Embed | None = None


class CallbackInfo(Reply):
    created_at: datetime


class Callback(CallbackInfo):
    url: str = Field(repr=False)


class Port(Reply):
    port: int
    url: str
    created_at: datetime
    callback: CallbackInfo | None = None
    newly_exposed: bool = False


class PortList(Reply):
    ports: list[Port]


class PortLink(Reply):
    url: str = Field(repr=False)
    expires_at: datetime


class PortToken(PortLink):
    token: str = Field(repr=False)


class ListeningPorts(Reply):
    ports: list[Annotated[int, Field(ge=1, le=65535)]]
