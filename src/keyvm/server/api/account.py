"""What the routes for people get: who is signed in, and their place in an organization."""

from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from keyvm.common.errors import KeyvmError, no_such
from keyvm.features.accounts.audit import Trail
from keyvm.features.accounts.credentials import unauthenticated
from keyvm.features.accounts.directory import EVERYONE, WORKERS, Membership, require_role
from keyvm.features.accounts.keys import Caller
from keyvm.features.accounts.sessions import Session, signed_out
from keyvm.models.accounts import PERMISSIONS, ApiKeyInfo
from keyvm.models.teams import Role
from keyvm.server.api.audit_trail import address_of
from keyvm.server.api.context import Services, services_of

T = TypeVar("T")


def work_in(services: Services, session: Session, project_id: str) -> Caller:
    person = services.accounts.people.by_id[session.person_id]
    member = services.accounts.directory.member_of_project(project_id, person.id)
    require_role(member, WORKERS)
    services.billing.customers.require_seat(member)
    info = ApiKeyInfo(
        id=session.id,
        key_id="",
        organization_id=member.organization_id,
        project_id=project_id,
        tool_permissions=list(PERMISSIONS),
        host_folders=person.is_operator,
    )
    return Caller(info, person.email, person.is_operator, person.id)


class Account:
    """A request with a person's session."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.services = services_of(request)
        self.accounts = self.services.accounts
        self.directory = self.accounts.directory
        self.session: Session = request.state.session
        self.person = self.accounts.people.by_id[self.session.person_id]
        # This is the project that X-Keyvm-Project names.
        self.project_id: str | None = request.state.credential and request.state.credential.project_id
        self.origin: str = request.state.origin
        self.address = address_of(request.scope)
        self.trail: Trail = request.state.trail
        self.trail.actor = "user", self.person.id, self.person.email

    def member(self, organization_id: str, roles: tuple[Role, ...] = EVERYONE) -> Membership:
        member = self.directory.member(organization_id, self.person.id)
        self.trail.organization_id = organization_id
        require_role(member, roles)
        return member

    def in_project(self, project_id: str, roles: tuple[Role, ...] = EVERYONE) -> Membership:
        organization_id = self.directory.member_of_project(project_id, self.person.id).organization_id
        self.trail.project_id = project_id
        return self.member(organization_id, roles)

    def about(self, organization_id: str, person_id: str) -> None:
        """Name a member as the target of the audit event."""
        member = self.directory.member(organization_id, person_id, "member")
        self.trail.target(person_id, self.accounts.people.by_id[member.person_id].email)

    async def once(self, key: str | None, make: Callable[[], Awaitable[T]]) -> T:
        if key is None:
            return await make()
        sent = self._request.url.path.encode() + await self._request.body()
        return await self.accounts.replays.once(f"{self.session.id} {key}", sent, make)


async def account_of(request: Request) -> Account:
    if not request.state.session:
        if not isinstance(request.state.credential, Caller) or request.url.path.startswith("/v1/auth/"):
            raise signed_out()
        hint = "It takes a person: use the console, or `keyvm auth login`."
        raise KeyvmError(
            "forbidden", "API keys cannot perform this action.", reason="session_required", hint=hint
        )
    return Account(request)


class Administration:
    """A request of the operator's, or of their billing system."""

    def __init__(self, request: Request) -> None:
        self.services = services = services_of(request)
        self.origin: str = request.state.origin
        self.trail: Trail = request.state.trail
        credential = request.state.credential
        if request.state.session:
            is_operator = Account(request).person.is_operator
        elif isinstance(credential, Caller):
            self.trail.take_caller(credential)
            is_operator = credential.is_operator
        else:
            raise unauthenticated()
        if not is_operator:
            raise KeyvmError("forbidden", "Only the operator may do this.", hint="Use the key in KEYVM_HOME.")
        self.trail.organization_id = services.accounts.directory.operators_project.organization_id
        self.trail.project_id = None

    def organization(self, organization_id: str) -> str:
        if not (found := self.services.accounts.directory.organizations.get(organization_id)):
            raise no_such("organization")
        self.trail.organization_id = organization_id
        self.trail.target(found.id, found.name)
        return organization_id


async def _administration(request: Request) -> Administration:
    return Administration(request)


Personal = Annotated[Account, Depends(account_of)]
Administrator = Annotated[Administration, Depends(_administration)]
