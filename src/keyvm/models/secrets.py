"""Secrets. No reply contains their values."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from keyvm.models.base import Reply, Request
from keyvm.models.egress import normal_domain

MAX_VALUE_BYTES = 64 << 10
MAX_BOUND = 50


def _fits(value: str) -> str:
    if len(value.encode()) > MAX_VALUE_BYTES or "\0" in value:
        raise ValueError(f"a value has at most {MAX_VALUE_BYTES} bytes, and no NUL")
    return value


def _normal_host(text: str) -> str:
    parts = re.fullmatch(r"(\*\.)?([^:/]+)(?::([1-9][0-9]{0,4}))?", text.strip())
    if not parts or int(parts[3] or 0) > 65535:
        raise ValueError("write a domain or *.domain, with :PORT if it is not 443")
    return (
        (parts[1] or "") + normal_domain(parts[2]) + (f":{parts[3]}" if parts[3] not in (None, "443") else "")
    )


SecretName = Annotated[str, Field(max_length=128, pattern=r"^[A-Z_][A-Z0-9_]*$")]
SecretNames = Annotated[list[SecretName], Field(max_length=MAX_BOUND)]
Tool = Literal["exec", "pty"]
Value = Annotated[str, AfterValidator(_fits)]
_Host = Annotated[str, Field(max_length=300), AfterValidator(_normal_host)]


class SecretChange(Request):
    description: Annotated[str, Field(max_length=1024)] | None = None
    allowed_workspace_ids: (
        Annotated[list[Annotated[str, Field(max_length=36)]], Field(max_length=1000)] | None
    ) = Field(None, description="Null for every workspace of the project")
    allowed_tools: list[Tool] = Field(["exec", "pty"], max_length=2)
    allowed_hosts: Annotated[list[_Host], Field(min_length=1, max_length=100)] | None = Field(
        None, description="Commands then get a placeholder, which is replaced in HTTPS headers to these hosts"
    )


class SecretValue(Request):
    value: Value = Field(repr=False)


class SecretRequest(SecretChange, SecretValue):
    name: SecretName


class Secret(Reply):
    id: str
    project_id: str
    scope: str = "project"
    name: str
    description: str | None = None
    allowed_workspace_ids: list[str] | None = None
    allowed_tools: list[str]
    allowed_hosts: list[str] | None = None
    version: int
    created_at: datetime
    updated_at: datetime
    deleted_at: datetime | None = None


class SecretVersion(Reply):
    id: str
    secret_id: str
    version: int
    created_at: datetime


class Rotation(Reply):
    secret: Secret
    version: SecretVersion


class BindingRequest(Request):
    names: SecretNames


class BoundSecret(Reply):
    name: str
    status: Literal["available", "not_allowed", "deleted"]
    secret_id: str | None = None
    scope: str = "project"


class Binding(Reply):
    workspace_id: str
    names: list[str]
    secrets: list[BoundSecret]
