"""An organization's named sets of credentials. No reply contains their values."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from keyvm.models.base import Id, Reply, Request
from keyvm.models.secrets import SecretName, Value
from keyvm.models.teams import Name

Provider = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]{0,31}$")]
Variables = Annotated[dict[SecretName, Value], Field(min_length=1, max_length=20)]


class AccountRequest(Request):
    label: Name
    provider: Provider = Field("default", description="Each provider has one active account")
    variables: Variables = Field(repr=False)
    organization_id: Id | None = None


class AccountChange(Request):
    label: Name | None = None
    variables: Variables | None = Field(None, repr=False, description="These replace all of its variables")


class Activation(Request):
    audience: Literal["organization"] = Field("organization", alias="for")


class AgentAccount(Reply):
    id: str
    provider: str
    label: str
    active: bool
    variable_names: list[str]
    created_at: datetime
    updated_at: datetime


class AgentAccounts(Reply):
    accounts: list[AgentAccount]
