"""Routes that rename and delete projects, organizations and people."""

from typing import Annotated

from fastapi import APIRouter, Query

from keyvm.common.errors import KeyvmError, no_such
from keyvm.features.accounts.directory import MANAGERS
from keyvm.features.accounts.people import person_view
from keyvm.models.teams import Contents, Email, NameRequest, Organization, Person, PersonChange, Project
from keyvm.server.api.account import Account, Administrator, Personal

router = APIRouter(prefix="/v1", tags=["teams"])
_PROJECT = "/projects/{project_id}"
_ORGANIZATION = "/organizations/{organization_id}"
Confirmation = Annotated[str, Query(description="The name or address of what is deleted")]


def _require_confirmed(given: str, name: str) -> None:
    if given.strip().casefold() != name.casefold():
        raise KeyvmError(
            "validation_failed",
            "That is not confirmed.",
            reason="confirm_name_mismatch",
            hint=f"Give {name} in confirm_name.",
            details={"field": "confirm_name"},
        )


@router.patch(_PROJECT)
async def rename_project(project_id: str, body: NameRequest, account: Personal) -> Project:
    account.in_project(project_id, MANAGERS)
    account.trail.target(project_id, f"{account.directory.projects[project_id].name} to {body.name}")
    project = await account.directory.update_project(project_id, name=body.name)
    return Project.model_validate(project, from_attributes=True)


@router.get(_PROJECT + "/contents")
async def count_project(project_id: str, account: Personal) -> Contents:
    account.in_project(project_id, MANAGERS)
    return await account.services.removals.contents_of_project(account.directory.projects[project_id])


@router.delete(_PROJECT, status_code=204)
async def delete_project(project_id: str, account: Personal, confirm_name: Confirmation = "") -> None:
    """Delete a project with its keys, secrets and logins. Its workspaces and volumes must be gone."""
    account.in_project(project_id, MANAGERS)
    project = account.directory.projects[project_id]
    account.trail.target(project_id, project.name)
    _require_confirmed(confirm_name, project.name)
    await account.services.removals.delete_project(project, account.person.email)


@router.patch(_ORGANIZATION)
async def rename_organization(organization_id: str, body: NameRequest, account: Personal) -> Organization:
    member = account.member(organization_id, MANAGERS)
    account.trail.target(organization_id, f"{account.directory.view(member).name} to {body.name}")
    await account.directory.rename_organization(organization_id, body.name)
    return account.directory.view(member)


@router.get(_ORGANIZATION + "/contents")
async def count_organization(organization_id: str, account: Personal) -> Contents:
    account.member(organization_id, MANAGERS)
    return await account.services.removals.contents_of_organization(organization_id)


@router.delete(_ORGANIZATION, status_code=204)
async def delete_organization(
    organization_id: str, account: Personal, confirm_name: Confirmation = ""
) -> None:
    """Delete an organization with all that it has. Its workspaces and volumes must be gone."""
    name = account.directory.view(account.member(organization_id, ("owner",))).name
    account.trail.target(organization_id, name)
    _require_confirmed(confirm_name, name)
    await account.services.removals.delete_organization(organization_id, account.person.email)


@router.patch("/account")
async def rename_account(body: PersonChange, account: Personal) -> Person:
    await account.accounts.rename_person(account.person.id, body.display_name)
    return person_view(account.accounts.people.by_id[account.person.id])


def _note_leaving(account: Account, organization_ids: list[str]) -> None:
    account.trail.target(account.person.id, account.person.email)
    for account.trail.organization_id in organization_ids:
        account.accounts.audit.add(account.trail.event("delete_account", "success", account.address))
    account.trail.organization_id = None


@router.delete("/account", status_code=204)
async def delete_account(account: Personal, confirm_name: Confirmation = "") -> None:
    """Delete your own account, which ends your sessions, keys, connectors and saved logins."""
    _require_confirmed(confirm_name, account.person.email)
    organization_ids = [one.id for one in account.directory.memberships(account.person.id)]
    await account.services.removals.delete_person(account.person)
    _note_leaving(account, organization_ids)
    await account.accounts.audit.flush()


@router.delete("/admin/people", status_code=204)
async def delete_person(admin: Administrator, email: Annotated[Email | None, Query()] = None) -> None:
    """Delete someone's account, as they could themselves."""
    if not (person := admin.services.accounts.people.by_email.get(email or "")):
        raise no_such("account")
    admin.trail.target(person.id, person.email)
    await admin.services.removals.delete_person(person)
