"""The organization and project that a request is about, from a session or a project's key."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from keyvm.common.errors import KeyvmError, no_such
from keyvm.features.accounts.directory import WORKERS
from keyvm.models.teams import Role
from keyvm.server.api.account import Account, account_of
from keyvm.server.api.context import control_of


@dataclass(frozen=True)
class Reach:
    organization_id: str
    # None stands for all of the organization's projects.
    project_id: str | None


def organizations_of(account: Account, named: str | None = None) -> list[str]:
    return [one.id for one in account.directory.memberships(account.person.id) if named in (None, one.id)]


def reach_of_person(
    account: Account, organization_id: str | None, project_id: str | None, roles: tuple[Role, ...] = WORKERS
) -> Reach:
    """Return the scope that the person names. A member of one organization need not name it."""
    if project_id := project_id or account.project_id:
        member = account.in_project(project_id, roles)
        if organization_id not in (None, member.organization_id):
            raise no_such("project")
        return Reach(member.organization_id, project_id)
    if len(found := organizations_of(account, organization_id)) > 1:
        raise KeyvmError(
            "validation_failed",
            "You are in several organizations.",
            reason="organization_required",
            hint="Give organization_id or project_id.",
        )
    return Reach(account.member(found[0] if found else "", roles).organization_id, None)


async def reach_of(
    request: Request, organization_id: str | None = None, project_id: str | None = None
) -> Reach:
    if request.state.session:
        return reach_of_person(await account_of(request), organization_id, project_id)
    control = await control_of(request)
    control.require_own_organization(organization_id)
    control.require_own_project(project_id)
    return Reach(control.organization_id, control.project_id)


Reader = Annotated[Reach, Depends(reach_of)]
