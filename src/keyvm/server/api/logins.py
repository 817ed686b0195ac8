"""Routes for saved logins. A key lists them, asks for one and has one filled in; values take a person."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime

from keyvm.features.accounts.directory import MANAGERS, WORKERS
from keyvm.features.approvals.requests import Asker
from keyvm.features.logins.catalog import Login, login_view, require_owner
from keyvm.models.base import Page
from keyvm.models.logins import (
    EntryPreview,
    EntryRequest,
    EntrySubmission,
    FillOutcome,
    FillRequest,
    LoginChange,
    NewLogin,
    Origin,
    Revealed,
    SiteLogin,
)
from keyvm.models.teams import Link, TicketRequest
from keyvm.server.api.account import Account, Personal
from keyvm.server.api.context import Hold, InProject, caller_of, services_of, workspace_for_tool
from keyvm.server.api.disconnects import unless_abandoned
from keyvm.server.api.reach import Reader, organizations_of, reach_of_person

router = APIRouter(prefix="/v1", tags=["logins"])


def _name(login: SiteLogin | Login) -> tuple[str, str]:
    return login.id, f"{login.username} at {login.site}"


async def _own_login(account: Account, login_id: str, *, or_as_manager: bool = False) -> Login:
    login = await account.services.consent.logins.get(login_id, organizations_of(account))
    account.trail.target(*_name(login))
    member = account.member(login.organization_id)
    if not (or_as_manager and member.role in MANAGERS):
        require_owner(login, member)
    return login


@router.get("/site-logins")
async def list_logins(
    reach: Reader,
    request: Request,
    site: Annotated[Origin | None, Query()] = None,
    created_after: AwareDatetime | None = None,
    created_by: Literal["agent"] | None = None,
) -> Page[SiteLogin]:
    services = services_of(request)
    found = await services.consent.logins.find(reach.organization_id, reach.project_id, site)
    return Page(
        data=[
            login_view(one)
            for one in found
            if not (created_by and one.owner_id) and not (created_after and one.created_at <= created_after)
        ]
    )


@router.post("/site-logins", status_code=201)
async def save_login(body: NewLogin, account: Personal) -> SiteLogin:
    reach = reach_of_person(account, body.organization_id, body.project_id)
    login = await account.services.consent.logins.add(
        reach.organization_id, reach.project_id, account.person, body
    )
    account.trail.target(*_name(login))
    return login


@router.post("/site-logins/links", status_code=201)
async def issue_login_link(body: EntryRequest, control: InProject) -> Link:
    """Return a link to a page where a member of the organization saves this login, once."""
    control.trail.target(None, body.site)
    origin = control.services.public_url or control.endpoint
    return await control.services.consent.links.issue(Asker.of(control.caller), body, origin)


@router.post("/site-logins/links/preview")
async def preview_login_link(body: TicketRequest, account: Personal) -> EntryPreview:
    link = await account.services.consent.links.find(body.token, organizations_of(account))
    return EntryPreview.model_validate(
        vars(link) | {"project_name": account.directory.projects[link.project_id].name}
    )


@router.post("/site-logins/links/redeem", status_code=201)
async def save_login_from_link(body: EntrySubmission, account: Personal) -> SiteLogin:
    links = account.services.consent.links
    member = account.in_project((await links.find(body.token, organizations_of(account))).project_id, WORKERS)
    login = await links.redeem(member.organization_id, account.person, body)
    account.trail.target(*_name(login))
    return login


@router.patch("/site-logins/{login_id}")
async def change_login(login_id: str, body: LoginChange, account: Personal) -> SiteLogin:
    login = await _own_login(account, login_id)
    if body.project_id:
        reach_of_person(account, login.organization_id, body.project_id)
    return await account.services.consent.logins.change(login, body)


@router.delete("/site-logins/{login_id}", status_code=204)
async def delete_login(login_id: str, account: Personal) -> None:
    login = await _own_login(account, login_id, or_as_manager=True)
    await account.services.consent.logins.remove(login, account.person.email)


@router.post("/site-logins/{login_id}/reveal")
async def reveal_login(login_id: str, account: Personal, response: Response) -> Revealed:
    """Show a login's values to the person who saved it, or an agent's to owners and admins."""
    response.headers["Cache-Control"] = "no-store"
    return account.services.consent.logins.reveal(await _own_login(account, login_id))


@router.post("/workspaces/{workspace_id}/browser/fill")
async def fill_login(workspace_id: str, body: FillRequest, request: Request, hold: Hold) -> FillOutcome:
    """Fill a login in. Repeat this while the reason is `waiting`. With no `url` it needs `computer`."""
    services = services_of(request)
    workspace = await workspace_for_tool(request, workspace_id, "browser")
    if not body.url:
        await workspace_for_tool(request, workspace_id, "computer")
    caller = caller_of(request)
    outcome = await unless_abandoned(
        request, services.consent.autofill.fill(Asker.of(caller), workspace, body, hold)
    )
    if outcome.filled:
        request.state.trail.take_caller(caller)
        request.state.trail.target(outcome.login_id, f"{outcome.username} at {body.site}")
    return outcome
