"""Routes for organizations, projects, keys, members and invitations. They take a person's session."""

from typing import Annotated

from fastapi import APIRouter, Query

from keyvm.common.errors import KeyvmError
from keyvm.features.accounts.directory import EVERYONE, MANAGERS, WORKERS, as_ceiling, require_role
from keyvm.models.base import Page
from keyvm.models.egress import EgressPolicy
from keyvm.models.logins import MemberCredentials
from keyvm.models.teams import (
    ApiKey,
    ConnectionRequest,
    Consent,
    Grantable,
    Invitation,
    InvitationRequest,
    KeyRequest,
    Member,
    NameRequest,
    NewKey,
    Organization,
    Project,
    Redirect,
    Role,
    RoleChange,
    TakenOver,
    TicketRequest,
)
from keyvm.server.api.account import Account, Personal
from keyvm.server.api.context import Cursor, IdempotencyKey, Limit
from keyvm.server.api.replies import page_after, page_of
from keyvm.workspaces.requests.clearance import host_folders_refusal

router = APIRouter(prefix="/v1", tags=["teams"])
_ORGANIZATION = "/organizations/{organization_id}"


@router.get("/organizations", response_model=Page[Organization])
async def list_organizations(account: Personal, limit: Limit = 50, cursor: Cursor = None) -> object:
    return page_after(account.directory.memberships(account.person.id), cursor, limit)


@router.post("/organizations", status_code=201)
async def create_organization(
    body: NameRequest, account: Personal, idempotency_key: IdempotencyKey = None
) -> Organization:
    """Create an organization with a project `default`. If sign-up is closed, only the operator may."""
    if not account.person.is_operator:
        account.accounts.sign_in.require_open()

    async def create() -> str:
        async with account.directory.lock:
            return (await account.directory.create_organization(body.name, account.person.id)).organization_id

    account.trail.target(organization_id := await account.once(idempotency_key, create), body.name)
    return account.directory.view(account.member(organization_id))


@router.get(_ORGANIZATION)
async def get_organization(organization_id: str, account: Personal) -> Organization:
    return account.directory.view(account.member(organization_id))


@router.get(_ORGANIZATION + "/projects", response_model=Page[Project])
async def list_projects(
    organization_id: str, account: Personal, limit: Limit = 50, cursor: Cursor = None
) -> object:
    account.member(organization_id)
    return page_after(account.directory.projects_of(organization_id), cursor, limit)


@router.post(_ORGANIZATION + "/projects", status_code=201)
async def create_project(
    organization_id: str, body: NameRequest, account: Personal, idempotency_key: IdempotencyKey = None
) -> Project:
    account.member(organization_id, MANAGERS)
    project = await account.once(
        idempotency_key, lambda: account.directory.add_project(organization_id, body.name)
    )
    account.trail.target(project.id, project.name)
    return Project.model_validate(project, from_attributes=True)


@router.get("/projects/{project_id}")
async def get_project(project_id: str, account: Personal) -> Project:
    account.in_project(project_id)
    return Project.model_validate(account.directory.projects[project_id], from_attributes=True)


@router.put("/projects/{project_id}/egress-ceiling")
async def set_egress_ceiling(project_id: str, body: EgressPolicy, account: Personal) -> Project:
    """Limit the network access of all the project's machines. The mode `internet` lifts the limit."""
    account.in_project(project_id, MANAGERS)
    account.trail.target(project_id, " ".join([body.mode, *body.allow])[:500])
    project = await account.directory.update_project(project_id, egress_ceiling=as_ceiling(body))
    await account.services.workspaces.egress.on_ceiling_change(project_id)
    return Project.model_validate(project, from_attributes=True)


def _require_may_grant(account: Account, project_id: str, granted: Grantable) -> None:
    account.services.billing.customers.require_seat(account.in_project(project_id, WORKERS))
    if granted.host_folders and not account.person.is_operator:
        raise host_folders_refusal("Only the operator may give a key the host's folders.", "Leave that out.")


@router.get("/projects/{project_id}/api-keys", response_model=Page[ApiKey])
async def list_keys(project_id: str, account: Personal, limit: Limit = 50, cursor: Cursor = None) -> object:
    """List the project's keys, newest first."""
    account.in_project(project_id, WORKERS)
    return page_of(await account.accounts.keys.page(project_id, cursor, limit + 1), limit)


@router.post("/projects/{project_id}/api-keys", status_code=201)
async def create_key(
    project_id: str, body: KeyRequest, account: Personal, idempotency_key: IdempotencyKey = None
) -> NewKey:
    _require_may_grant(account, project_id, body)

    async def create() -> NewKey:
        async with account.directory.lock:
            return await account.accounts.keys.create(project_id, body, account.person.id)

    made = await account.once(idempotency_key, create)
    account.trail.target(made.api_key.id, body.name)
    return made


@router.delete("/projects/{project_id}/api-keys/{api_key_id}", status_code=204)
async def revoke_key(project_id: str, api_key_id: str, account: Personal) -> None:
    """Revoke a key. Members may revoke their own, and owners and admins any."""
    member = account.in_project(project_id, WORKERS)
    key = await account.accounts.keys.get(project_id, api_key_id)
    account.trail.target(key.id, key.name)
    if key.created_by != account.person.id:
        require_role(member, MANAGERS)
    await account.accounts.keys.revoke(key)


@router.get(_ORGANIZATION + "/members", response_model=Page[Member])
async def list_members(
    organization_id: str, account: Personal, limit: Limit = 50, cursor: Cursor = None
) -> object:
    account.member(organization_id)
    members = account.directory.members[organization_id]
    rest = [account.accounts.member_view(members[one]) for one in sorted(members) if one > (cursor or "")]
    return page_of(rest, limit, lambda member: member.user_id)


@router.get(_ORGANIZATION + "/members/{user_id}/credentials")
async def list_member_credentials(organization_id: str, user_id: str, account: Personal) -> MemberCredentials:
    """List the keys and saved logins that would end if this person left."""
    account.member(organization_id, EVERYONE if user_id == account.person.id else MANAGERS)
    member = account.directory.member(organization_id, user_id, "member")
    return await account.services.consent.departures.credentials_of(member)


async def _change_role(
    account: Account, organization_id: str, user_id: str, role: Role | None, take_over: list[str]
) -> None:
    actor = account.member(organization_id)
    account.about(organization_id, user_id)
    taken = f", taking over {' '.join(take_over)}" if take_over else ""
    account.trail.target_name = f"{account.trail.target_name}{f' to {role}' if role else ''}{taken}"
    await account.services.consent.departures.change_role(actor, user_id, role, take_over)


@router.patch(_ORGANIZATION + "/members/{user_id}")
async def change_role(organization_id: str, user_id: str, body: RoleChange, account: Personal) -> Member:
    """Change a role. `billing` opens no project, so it ends the person's keys and saved logins."""
    await _change_role(account, organization_id, user_id, body.role, body.take_over)
    return account.accounts.member_view(account.directory.member(organization_id, user_id, "member"))


@router.delete(_ORGANIZATION + "/members/{user_id}", status_code=204)
async def remove_member(
    organization_id: str,
    user_id: str,
    account: Personal,
    take_over: Annotated[TakenOver, Query(default_factory=list)],
) -> None:
    """Remove a member. Their keys, connectors and saved logins end, unless you take them over."""
    await _change_role(account, organization_id, user_id, None, take_over)


@router.get(_ORGANIZATION + "/invitations", response_model=Page[Invitation])
async def list_invitations(
    organization_id: str, account: Personal, limit: Limit = 50, cursor: Cursor = None
) -> object:
    account.member(organization_id, MANAGERS)
    return page_after(
        await account.accounts.invitations.pending(organization_id=organization_id), cursor, limit
    )


@router.post(_ORGANIZATION + "/invitations", status_code=201)
async def invite(
    organization_id: str, body: InvitationRequest, account: Personal, idempotency_key: IdempotencyKey = None
) -> Invitation:
    sender = account.member(organization_id)
    account.trail.target(None, f"{body.email} as {body.role}")
    invited = account.accounts.people.by_email.get(body.email)
    if invited and invited.id in account.directory.members[organization_id] and sender.role in MANAGERS:
        raise KeyvmError(
            "conflict",
            f"{body.email} is a member already.",
            reason="already_member",
            hint="Change their role instead.",
            details={"field": "email"},
        )
    invitation, token = await account.once(
        idempotency_key, lambda: account.accounts.invitations.create(sender, body)
    )
    return Invitation(
        **vars(invitation),
        url=f"{account.services.public_url or account.origin}/console/invitation#token={token}",
    )


@router.delete(_ORGANIZATION + "/invitations/{invitation_id}", status_code=204)
async def revoke_invitation(organization_id: str, invitation_id: str, account: Personal) -> None:
    account.member(organization_id, MANAGERS)
    account.trail.target(
        invitation_id, (await account.accounts.invitations.revoke(organization_id, invitation_id)).email
    )


@router.post("/invitations/accept")
async def accept_invitation(body: TicketRequest, account: Personal) -> Organization:
    invitations = account.accounts.invitations
    async with account.directory.lock:
        member = await invitations.accept(await invitations.find(body.token), account.person)
    account.trail.target(None, f"{account.person.email} as {member.role}")
    return account.directory.view(account.member(member.organization_id))


@router.post("/connections/preview")
async def preview_connection(body: TicketRequest, account: Personal) -> ConnectionRequest:
    """Say which MCP client asks to be connected."""
    return ConnectionRequest.model_validate(
        account.accounts.connectors.requests.peek(body.token), from_attributes=True
    )


@router.post("/connections/approve")
async def approve_connection(body: Consent, account: Personal) -> Redirect:
    _require_may_grant(account, body.project_id, body)
    account.trail.target(None, account.accounts.connectors.requests.peek(body.token).client_name)
    return Redirect(redirect_url=account.accounts.connectors.approve(account.person.id, body))


@router.post("/connections/deny")
async def deny_connection(body: TicketRequest, account: Personal) -> Redirect:
    return Redirect(
        redirect_url=account.accounts.connectors.requests.redeem(body.token).answer(error="access_denied")
    )
