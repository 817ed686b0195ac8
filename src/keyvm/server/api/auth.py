"""Routes for signing up, signing in, and a person's sessions."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends, Request

from keyvm.common.errors import KeyvmError, no_such
from keyvm.features.accounts.oidc import Oidc
from keyvm.features.accounts.people import person_view
from keyvm.features.accounts.service import Accounts
from keyvm.features.accounts.sign_in import Visitor
from keyvm.features.accounts.throttle import Rate
from keyvm.models.base import Page
from keyvm.models.teams import (
    InvitationPreview,
    Link,
    LoginRequest,
    OidcFinish,
    OidcStart,
    PasswordChange,
    ResetRequest,
    SessionInfo,
    SessionState,
    SignedIn,
    SignInOptions,
    SignupRequest,
    TicketRequest,
)
from keyvm.server.api.account import Account, Personal
from keyvm.server.api.audit_trail import address_of
from keyvm.server.api.context import services_of

# The routes of the first router need no credential.
public_router = APIRouter(prefix="/v1/auth", tags=["auth"])
router = APIRouter(prefix="/v1/auth", tags=["auth"])
_OIDC_STARTS = Rate(100, 600)


class _Visit:
    def __init__(self, request: Request) -> None:
        self.accounts: Accounts = services_of(request).accounts
        self.address = address_of(request.scope)
        self.origin: str = request.state.origin
        is_loopback = re.match(r"http://(localhost|127\.|\[::1\])", request.headers.get("origin", "").lower())
        self.visitor = Visitor(self.address, is_local_browser=bool(is_loopback))

    @property
    def oidc(self) -> Oidc:
        if not self.accounts.oidc:
            raise KeyvmError(
                "not_found", "This server has no OpenID provider.", hint="Sign in with a password."
            )
        return self.accounts.oidc


async def _visit(request: Request) -> _Visit:
    return _Visit(request)


Visit = Annotated[_Visit, Depends(_visit)]


@public_router.get("/options")
async def get_sign_in_options(visit: Visit) -> SignInOptions:
    oidc = visit.accounts.oidc
    return SignInOptions(signup=visit.accounts.sign_in.is_open, oidc_name=oidc.name if oidc else None)


@public_router.post("/signup", status_code=201)
async def sign_up(body: SignupRequest, visit: Visit) -> SignedIn:
    """Create an account. Without an invitation, also create an organization, a project and a key."""
    return await visit.accounts.sign_in.sign_up(body, visit.visitor)


@public_router.post("/login")
async def sign_in(body: LoginRequest, visit: Visit) -> SignedIn:
    return await visit.accounts.sign_in.with_password(body, visit.visitor)


@public_router.post("/links/redeem")
async def sign_in_with_link(body: TicketRequest, visit: Visit) -> SignedIn:
    return await visit.accounts.sign_in.with_link(body.token, visit.visitor)


@public_router.post("/password/reset/confirm")
async def reset_password(body: ResetRequest, visit: Visit) -> SignedIn:
    return await visit.accounts.sign_in.reset_password(body, visit.visitor)


@public_router.post("/invitation")
async def preview_invitation(body: TicketRequest, visit: Visit) -> InvitationPreview:
    invitation = await visit.accounts.invitations.find(body.token)
    name = visit.accounts.directory.organizations[invitation.organization_id].name
    return InvitationPreview(organization_name=name, email=invitation.email, role=invitation.role)


@public_router.post("/oidc/start")
async def start_oidc(visit: Visit) -> OidcStart:
    visit.accounts.throttle.admit("sign-ins", (("oidc", visit.address), _OIDC_STARTS))
    return await visit.oidc.start(f"{visit.origin}/console/oidc")


@public_router.post("/oidc/finish")
async def finish_oidc(body: OidcFinish, visit: Visit) -> SignedIn:
    return await visit.accounts.sign_in.with_identity(await visit.oidc.finish(body), visit.visitor)


def _sessions(account: Account) -> list[SessionInfo]:
    return [
        SessionInfo(
            id=one.id, created_at=one.created_at, expires_at=one.expires_at, current=one is account.session
        )
        for one in account.accounts.sessions.of(account.person.id)
    ]


@router.get("/session")
async def get_session(account: Personal) -> SessionState:
    return SessionState(
        user=person_view(account.person), session=next(one for one in _sessions(account) if one.current)
    )


@router.get("/sessions")
async def list_sessions(account: Personal) -> Page[SessionInfo]:
    return Page(data=_sessions(account))


@router.delete("/sessions/{session_id}", status_code=204)
async def revoke_session(session_id: str, account: Personal) -> None:
    if not (
        found := [one for one in account.accounts.sessions.of(account.person.id) if one.id == session_id]
    ):
        raise no_such("session")
    await account.accounts.sessions.end(*found)


@router.post("/logout", status_code=204)
async def sign_out(account: Personal) -> None:
    await account.accounts.sessions.end(account.session)


@router.post("/logout-all", status_code=204)
async def sign_out_everywhere(account: Personal) -> None:
    await account.accounts.sessions.end(*account.accounts.sessions.of(account.person.id))


@router.post("/password/change")
async def change_password(body: PasswordChange, account: Personal) -> SessionState:
    await account.accounts.sign_in.change_password(account.session, body, Visitor(account.address))
    account.person = account.accounts.people.by_id[account.person.id]
    return await get_session(account)


@router.post("/links", status_code=201)
async def issue_sign_in_link(account: Personal) -> Link:
    """Return a link that signs a browser, or the command line, in as this person, once."""
    links = account.accounts.sign_in.links
    return Link(
        url=f"{account.origin}/console/link#token={links.issue(account.person)}", expires_at=links.expiry
    )
