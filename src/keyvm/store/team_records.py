"""The records of people, their organizations and what those have used."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from keyvm.models.teams import Role
from keyvm.store.records import Record


@dataclass(frozen=True, kw_only=True)
class PersonRecord(Record):
    email: str
    display_name: str | None = None
    password_hash: str | None = field(default=None, repr=False)
    # This is an OpenID provider's issuer and subject.
    identity: str | None = None
    is_operator: bool = False


@dataclass(frozen=True, kw_only=True)
class SessionRecord(Record):
    person_id: str
    secret_sha256: str
    expires_at: datetime
    # This is set for a local browser, which would send it to whatever takes the daemon's port next.
    ends_with_daemon: bool = False


@dataclass(frozen=True, kw_only=True)
class MemberRecord(Record):
    organization_id: str
    person_id: str
    role: Role
    seated_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class InvitationRecord(Record):
    organization_id: str
    email: str
    role: Role
    secret_sha256: str
    invited_by: str
    expires_at: datetime


@dataclass(frozen=True, kw_only=True)
class OauthClientRecord(Record):
    # This is what the client sent to register, without a secret.
    registration: dict[str, Any]
    is_used: bool = False


@dataclass(frozen=True, kw_only=True)
class AuditRecord(Record):
    organization_id: str
    project_id: str | None = None
    actor_type: str
    actor_id: str
    actor_name: str
    action: str
    target_id: str | None = None
    target_name: str | None = None
    outcome: str = "success"
    request_id: str | None = None
    address: str | None = None


@dataclass(frozen=True, kw_only=True)
class FeedbackRecord(Record):
    organization_id: str
    sender_id: str
    sender_name: str
    category: str
    message: str
    context: dict[str, str]
    # This is a hash of the sender and the message, ignoring letter case and spacing.
    fingerprint: str


@dataclass(frozen=True, kw_only=True)
class SubjectRecord(Record):
    """A record about something that is charged for: a workspace, a volume or a project's builds."""

    organization_id: str
    project_id: str
    subject_id: str
    name: str
    labels: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class UsageRecord(SubjectRecord):
    """A subject's usage on one day in UTC. Its id is a hash of the day, the subject and its labels."""

    day: str
    cpu_hours: float = 0
    memory_gib_hours: float = 0
    resident_gib_hours: float = 0
    storage_gib_hours: float = 0
    egress_gib: float = 0


@dataclass(frozen=True, kw_only=True)
class StorageGaugeRecord(SubjectRecord):
    """How much a subject stores, and how far that has been counted. Its id is the subject's."""

    stored_bytes: int
    measured_at: datetime
    counted_until: datetime


@dataclass(frozen=True, kw_only=True)
class MachineGaugeRecord(Record):
    """How far a running machine has been counted. Its id is its workspace's."""

    pid: int
    cpu_seconds: float
    counted_until: datetime
