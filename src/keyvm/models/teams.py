"""People, organizations, projects and their keys."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field, StringConstraints

from keyvm.models.accounts import KeyLimits, Permission
from keyvm.models.base import Id, Reply, Request, printable
from keyvm.models.egress import EgressPolicy
from keyvm.models.secrets import SecretName

Role = Literal["owner", "admin", "member", "billing"]


def _normal_email(text: str) -> str:
    if not re.fullmatch(r"[^\s@]+@[^\s@]+", printable(text)):
        raise ValueError("write an address such as ada@example.com")
    return text.lower()


Email = Annotated[
    str, StringConstraints(strip_whitespace=True, max_length=254), AfterValidator(_normal_email)
]
Name = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100), AfterValidator(printable)
]
Password = Annotated[str, Field(max_length=1024, repr=False)]
NewPassword = Annotated[str, Field(min_length=12, max_length=1024, repr=False)]
Token = Annotated[str, Field(min_length=1, max_length=256, repr=False)]
TakenOver = Annotated[
    list[Id],
    Field(
        max_length=1000, description="The ids of their keys and logins that become yours and go on working"
    ),
]


class Person(Reply):
    id: str
    email: str
    display_name: str | None = None
    is_operator: bool = False
    sign_in: Literal["password", "oidc", "link"] = "password"


class Organization(Reply):
    id: str
    name: str
    role: Role


class Project(Reply):
    id: str
    organization_id: str
    name: str
    egress_ceiling: EgressPolicy | None = None
    created_at: datetime


class PersonalMe(Reply):
    type: Literal["user"] = "user"
    user: Person
    memberships: list[Organization]


class NameRequest(Request):
    name: Name


class PersonChange(Request):
    display_name: Name | None


class Contents(Reply):
    """What a project or an organization holds. It cannot be deleted while it has any of the first three."""

    workspaces: int = 0
    volumes: int = 0
    unfinished_builds: int = 0
    api_keys: int = 0
    secrets: int = 0
    logins: int = 0
    projects: int = 0
    members: int = 0
    templates: int = 0
    agent_accounts: int = 0

    def in_words(self, *only: str) -> str:
        counts = {
            name.replace("_", " ").replace("api", "API"): count
            for name, count in self
            if not only or name in only
        }
        return ", ".join(
            f"{count} {name[: -1 if count == 1 else None]}" for name, count in counts.items() if count
        )


class SignInOptions(Reply):
    signup: bool
    oidc_name: str | None = Field(description="Null without an OpenID provider")


class EmailRequest(Request):
    email: Email


class LoginRequest(EmailRequest):
    password: Password


class SignupRequest(EmailRequest):
    password: NewPassword
    display_name: Name | None = None
    invitation: str | None = Field(
        None,
        max_length=256,
        repr=False,
        description="The token of its link. With one, sign-up need not be open",
    )


class TicketRequest(Request):
    token: Token


class ResetRequest(TicketRequest):
    new_password: NewPassword


class PasswordChange(Request):
    current_password: Password = ""
    new_password: NewPassword


class OidcStart(Reply):
    url: str
    token: str = Field(repr=False, description="Keep it in the browser, and finish with it")


class OidcFinish(TicketRequest):
    code: str = Field(max_length=8192, repr=False)
    state: Token


class Link(Reply):
    url: str = Field(repr=False)
    expires_at: datetime


class Grantable(Request):
    tool_permissions: list[Permission] = Field(max_length=32)
    egress_ceiling: EgressPolicy | None = Field(None, description="The widest network that it may work with")
    secrets: Annotated[list[SecretName], Field(max_length=1000)] | None = Field(
        None, description="The only secrets that it may use. It then cannot change any"
    )
    host_folders: bool = Field(
        False, description="Whether it may work where the operator has mounted folders"
    )


class KeyRequest(Grantable, NameRequest):
    expires_at: AwareDatetime | None = None


class ApiKey(KeyLimits):
    id: str
    key_id: str
    project_id: str
    name: str
    tool_permissions: list[str]
    is_operator: bool
    is_connector: bool = False
    created_by: str | None = Field(description="Who made it or took it over. It ends when they leave")
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    last_used_at: datetime | None = Field(None, description="Given in a list. A cluster may lag by a minute")


class NewKey(Reply):
    api_key: ApiKey
    secret: str = Field(repr=False, description="Shown only this once")


class SignedIn(Reply):
    status: Literal["authenticated"] = "authenticated"
    user: Person
    session_token: str = Field(repr=False)
    session_expires_at: datetime
    first_key: NewKey | None = Field(None, description="The key of the project that a sign-up made")


class SessionInfo(Reply):
    id: str
    created_at: datetime
    expires_at: datetime
    current: bool


class SessionState(Reply):
    state: Literal["authenticated"] = "authenticated"
    user: Person
    session: SessionInfo


class Member(Reply):
    user_id: str
    email: str
    display_name: str | None
    role: Role
    joined_at: datetime


class RoleRequest(Request):
    role: Role


class RoleChange(RoleRequest):
    take_over: TakenOver = Field(default_factory=list)


class InvitationRequest(EmailRequest, RoleRequest):
    pass


class Invitation(Reply):
    id: str
    email: str
    role: Role
    created_at: datetime
    expires_at: datetime
    url: str | None = Field(
        None, repr=False, description="Shown once. keyvm sends no mail: pass it on yourself"
    )


class InvitationPreview(Reply):
    organization_name: str
    email: str
    role: Role


class ConnectionRequest(Reply):
    client_name: str
    redirect_uri: str


class Consent(TicketRequest, Grantable):
    project_id: str = Field(max_length=36)


class Redirect(Reply):
    redirect_url: str = Field(repr=False)


class AuditEvent(Reply):
    id: str
    created_at: datetime
    actor_type: str = Field(description="`user` or `api_key`")
    actor_id: str
    actor_name: str
    action: str
    outcome: str = Field(description="`success`, `denied` or `failure`")
    project_id: str | None
    target_id: str | None
    target_name: str | None
    address: str | None
    request_id: str | None
