"""The records of what agents ask of people, and of the credentials that people lend them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from keyvm.models.approvals import Action, Decision, EventKind, Mode, State
from keyvm.store.records import MarkedRecord, Record, now


@dataclass(frozen=True, kw_only=True)
class PolicyRecord(Record):
    """An organization's approval policy. Its id is the organization's."""

    default_mode: Mode = "routine"
    project_modes: dict[str, Mode] = field(default_factory=dict)
    # Each is a `Rule`.
    rules: list[dict[str, Any]] = field(default_factory=list)
    limit_cents: int | None = None
    # This is the month of `spent_cents`, such as 2026-01.
    month: str = ""
    spent_cents: int = 0


@dataclass(frozen=True, kw_only=True)
class RequestRecord(MarkedRecord):
    organization_id: str
    project_id: str
    requested_by: str
    action: Action
    summary: str
    amount_cents: int = 0
    # The next six fields are for the actions that keyvm enforces.
    workspace_id: str | None = None
    workspace_key: str | None = None
    # This is a host or an origin.
    subject: str | None = None
    username: str | None = None
    login_id: str | None = None
    fields: list[str] = field(default_factory=list)
    state: State = "pending"
    # This is None if the policy decided.
    decision: Decision | None = None
    text: str | None = None
    # This ends the wait for an answer, and later the answer's validity.
    expires_at: datetime


@dataclass(frozen=True, kw_only=True)
class ActivityRecord(Record):
    organization_id: str
    project_id: str | None = None
    actor: str
    kind: EventKind
    summary: str
    outcome: str = "done"
    amount_cents: int = 0


@dataclass(frozen=True, kw_only=True)
class LoginRecord(Record):
    organization_id: str
    # None makes it available to every project.
    project_id: str | None
    # This is None if an agent made the login.
    owner_id: str | None
    created_by: str
    # Its owner took it over from the person who saved it, and so may not learn its values.
    is_taken_over: bool = False
    site: str
    related_origins: list[str] = field(default_factory=list)
    username: str
    # These are the encrypted `Values`, and then what can be said of them without the key.
    sealed: str = field(default="", repr=False)
    has_password: bool = False
    has_totp: bool = False
    passkey_count: int = 0
    version: int = 0
    updated_at: datetime = field(default_factory=now)
    last_used_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class LoginLinkRecord(Record):
    """A link to the page that saves a login. Its id is the hash of its token."""

    organization_id: str
    project_id: str
    requested_by: str
    site: str
    username: str | None
    expires_at: datetime


@dataclass(frozen=True, kw_only=True)
class AgentAccountRecord(Record):
    organization_id: str
    provider: str
    label: str
    active: bool
    # The operator set its variables, so workspaces with host folders may have them.
    is_operators: bool = False
    variable_names: list[str] = field(default_factory=list)
    sealed: str = field(default="", repr=False)
    updated_at: datetime = field(default_factory=now)
