"""Renaming and deleting projects, organizations and one's own account."""

from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.output import Json, confirm_deletion, print_list, printable, tell
from keyvm.cli.session import all_projects, as_person, choose_project, the_one
from keyvm.common.errors import KeyvmError

if TYPE_CHECKING:
    from keyvm.client.people import PersonClient
    from keyvm.models.teams import Organization

organizations = typer.Typer(no_args_is_help=True, help="Each organization has its own people and projects.")
account = typer.Typer(no_args_is_help=True, help="Your own account.")
Named = Annotated[str, typer.Argument(help="Its name or id.")]
NewName = Annotated[str, typer.Argument(help="The new name.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


def _confirm(question: str, yes: bool) -> None:
    tell(question)
    confirm_deletion("Delete it for good?", yes=yes)


def _delete(client: "PersonClient", path: str, name: str, project_ids: list[str], yes: bool) -> None:
    """Delete a project or an organization, after the workspaces and volumes that keep it."""
    from keyvm.models.teams import Contents

    contents = client.call(Contents, "GET", f"{path}/contents")
    _confirm(printable(f"With {name} go: {contents.in_words() or 'nothing else'}."), yes)
    try:
        client.request("DELETE", path, confirm_name=name).close()
    except KeyvmError as error:
        # Any other refusal would still stand after the workspaces were gone.
        if error.reason != "not_empty":
            raise
        for project_id in project_ids:
            client.empty_project(project_id)
        client.request("DELETE", path, confirm_name=name).close()
    print(f"Deleted {printable(name)}")


def rename_project(project: Named, name: NewName) -> None:
    """Rename a project."""
    with as_person() as client:
        client.request("PATCH", f"/v1/projects/{choose_project(client, project).id}", {"name": name}).close()
    print(f"Renamed to {printable(name)}")


def delete_project(project: Named, yes: Yes = False) -> None:
    """Delete a project with its workspaces, volumes, keys, secrets and logins."""
    with as_person() as client:
        chosen = choose_project(client, project)
        _delete(client, f"/v1/projects/{chosen.id}", chosen.name, [chosen.id], yes)


def _every(client: "PersonClient") -> list["Organization"]:
    from keyvm.models.teams import Organization

    return list(client.every(Organization, "/v1/organizations"))


def _choose(client: "PersonClient", named: str) -> "Organization":
    fitting = (one for one in _every(client) if named.strip().casefold() in (one.id, one.name.casefold()))
    return the_one(fitting, "organization", "organizations ls")


@organizations.command("ls")
def list_organizations(as_json: Json = False) -> None:
    """List the organizations that you are in."""
    with as_person(as_json) as client:
        found = _every(client)
    print_list(found, as_json, ("NAME", "ID", "ROLE"), ((one.name, one.id, one.role) for one in found))


@organizations.command("rename")
def rename_organization(organization: Named, name: NewName) -> None:
    """Rename an organization."""
    with as_person() as client:
        client.request(
            "PATCH", f"/v1/organizations/{_choose(client, organization).id}", {"name": name}
        ).close()
    print(f"Renamed to {printable(name)}")


@organizations.command("rm")
def delete_organization(organization: Named, yes: Yes = False) -> None:
    """Delete an organization with its projects, and all that is in them."""
    with as_person() as client:
        chosen = _choose(client, organization)
        projects = [project.id for holder, project in all_projects(client) if holder.id == chosen.id]
        _delete(client, f"/v1/organizations/{chosen.id}", chosen.name, projects, yes)


@account.command("rename")
def rename_account(name: NewName) -> None:
    """Change the name that others see."""
    with as_person() as client:
        client.request("PATCH", "/v1/account", {"display_name": name}).close()
    print(f"Renamed to {printable(name)}")


@account.command("rm")
def delete_account(yes: Yes = False) -> None:
    """Delete your account."""
    from keyvm.models.teams import PersonalMe

    with as_person() as client:
        email = client.call(PersonalMe, "GET", "/v1/me").user.email
        _confirm(printable(f"With {email} go its memberships, keys, connectors and saved logins."), yes)
        client.request("DELETE", "/v1/account", confirm_name=email).close()
    print(f"Deleted {printable(email)}")
