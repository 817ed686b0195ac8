"""`keyvm keys`, `keyvm projects` and `keyvm members`."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.output import Json, print_list, print_models, print_result, print_table, printable, tell, when
from keyvm.cli.session import InProject, all_projects, as_person, choose_project, organization_path, the_one

if TYPE_CHECKING:
    from keyvm.client.people import PersonClient
    from keyvm.models.egress import EgressPolicy
    from keyvm.models.logins import SiteLogin
    from keyvm.models.teams import ApiKey

keys = typer.Typer(no_args_is_help=True, help="A project's API keys.")
projects = typer.Typer(no_args_is_help=True, help="Each project has its own workspaces, keys and secrets.")
members = typer.Typer(no_args_is_help=True, help="The people of an organization.")
Email = Annotated[str, typer.Argument(help="The person's address.")]
TakeOver = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Keep this key or login, from `keyvm members credentials`, as yours. May be repeated.",
    ),
]
Network = Annotated[
    str | None,
    typer.Option(metavar="MODE", help="The network ceiling: none, registries, allowlist or internet."),
]
Allow = Annotated[
    list[str] | None, typer.Option(metavar="HOST", help="A host that the ceiling allows. May be repeated.")
]
_ROLES = "owner, admin, member or billing."


def _network(policy: "EgressPolicy | None") -> str:
    return " ".join([policy.mode, *policy.allow]) if policy else "internet"


def _limits(key: "ApiKey") -> str:
    parts = {
        f"network: {_network(key.egress_ceiling)}": key.egress_ceiling,
        f"secrets: {' '.join(key.secrets or ['none'])}": key.secrets is not None,
        "host folders": key.host_folders,
    }
    return "; ".join(text for text, applies in parts.items() if applies) or "-"


@keys.command("ls")
def list_keys(project: InProject = None, as_json: Json = False) -> None:
    """List the keys, without their secrets."""
    from keyvm.models.teams import ApiKey

    with as_person(as_json) as client:
        found = list(client.every(ApiKey, f"/v1/projects/{choose_project(client, project).id}/api-keys"))
    rows = []
    for key in found:
        state = (
            "revoked" if key.revoked_at else f"until {when(key.expires_at)}" if key.expires_at else "active"
        )
        rows.append(
            (
                key.name,
                key.key_id,
                " ".join(key.tool_permissions) or "-",
                _limits(key),
                when(key.created_at),
                when(key.last_used_at) if key.last_used_at else "-",
                state,
            )
        )
    print_list(found, as_json, ("NAME", "ID", "TOOLS", "REACH", "CREATED", "LAST USED", "STATE"), rows)


@keys.command("create")
def create_key(
    name: str,
    tools: Annotated[str | None, typer.Option(help="Such as exec,files. By default, all.")] = None,
    days: Annotated[int | None, typer.Option(min=1, max=3650, help="Days until it expires.")] = None,
    network: Network = None,
    allow: Allow = None,
    secrets: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="The only secrets that it may use, such as A,B, or none."),
    ] = None,
    host_folders: Annotated[
        bool, typer.Option("--host-folders", help="Let it work where the operator has mounted folders.")
    ] = False,
    project: InProject = None,
    as_json: Json = False,
) -> None:
    """Create a key and print its secret, which is shown only this once."""
    from keyvm.mcp.shell.flags import parse_egress
    from keyvm.models.accounts import PERMISSIONS
    from keyvm.models.teams import NewKey

    body: dict[str, object] = {
        "name": name,
        "tool_permissions": PERMISSIONS if tools is None else tools.lower().replace(",", " ").split(),
        "expires_at": days and (datetime.now(UTC) + timedelta(days)).isoformat(),
        "host_folders": host_folders,
    }
    if secrets is not None:
        body["secrets"] = [] if secrets.strip() == "none" else secrets.replace(",", " ").split()
    with as_person(as_json) as client:
        if ceiling := parse_egress(network, allow or []):
            body["egress_ceiling"] = ceiling.model_dump()
        made = client.call(
            NewKey, "POST", f"/v1/projects/{choose_project(client, project).id}/api-keys", body
        )
    print_result(made, as_json, made.secret)


@keys.command("revoke")
def revoke_key(
    key: Annotated[str, typer.Argument(help="Its name or id.")], project: InProject = None
) -> None:
    """Revoke a key at once, with its tool tokens and its open streams."""
    from keyvm.models.teams import ApiKey

    with as_person() as client:
        path = f"/v1/projects/{choose_project(client, project).id}/api-keys"
        living = (one for one in client.every(ApiKey, path) if not one.revoked_at)
        fitting = (one for one in living if key.casefold() in (one.id, one.key_id, one.name.casefold()))
        found = the_one(fitting, "key", "keys ls")
        client.request("DELETE", f"{path}/{found.id}").close()
    print(f"Revoked {printable(found.name)}")


@projects.command("ls")
def list_projects(as_json: Json = False) -> None:
    """List the projects of all your organizations."""
    with as_person(as_json) as client:
        found = all_projects(client)
    if as_json:
        return print_models(project for _, project in found)
    rows = (
        (project.name, project.id, organization.name, organization.role) for organization, project in found
    )
    return print_table(("NAME", "ID", "ORGANIZATION", "ROLE"), rows)


@projects.command("create")
def create_project(name: str, as_json: Json = False) -> None:
    """Make a project in the organization of the one in use."""
    from keyvm.models.teams import Project

    with as_person(as_json) as client:
        made = client.call(Project, "POST", f"{organization_path(client, None)}/projects", {"name": name})
    print_result(made, as_json, f"Created {made.name}")


@projects.command("ceiling")
def network_ceiling(
    network: Network = None, allow: Allow = None, project: InProject = None, as_json: Json = False
) -> None:
    """Show or replace the widest network that the project's machines may have. It applies at once."""
    from keyvm.mcp.shell.flags import parse_egress
    from keyvm.models.teams import Project

    with as_person(as_json) as client:
        chosen = choose_project(client, project)
        if ceiling := parse_egress(network, allow or []):
            chosen = client.call(
                Project, "PUT", f"/v1/projects/{chosen.id}/egress-ceiling", ceiling.model_dump()
            )
    print_result(
        chosen, as_json, printable(f"Network ceiling of {chosen.name}: {_network(chosen.egress_ceiling)}")
    )


@projects.command("use")
def use_project(project: Annotated[str, typer.Argument(help="Its name or id.")]) -> None:
    """Choose the project for keys, members, usage and audit. Workspace commands follow their key."""
    with as_person() as client:
        chosen = choose_project(client, project)
        assert client.sign_in
        client.keep(client.sign_in.model_copy(update={"project_id": chosen.id}))
    print(f"Using {printable(chosen.name)}")


def _member_path(client: "PersonClient", project: str | None, email: str) -> str:
    from keyvm.models.teams import Member

    path = f"{organization_path(client, project)}/members"
    found = (one for one in client.every(Member, path) if one.email == email.strip().lower())
    return f"{path}/{the_one(found, 'member', 'members ls').user_id}"


@members.command("ls")
def list_members(project: InProject = None, as_json: Json = False) -> None:
    """List the members and their roles."""
    from keyvm.models.teams import Member

    with as_person(as_json) as client:
        found = list(client.every(Member, f"{organization_path(client, project)}/members"))
    rows = ((one.email, one.display_name or "-", one.role, when(one.joined_at)) for one in found)
    print_list(found, as_json, ("EMAIL", "NAME", "ROLE", "JOINED"), rows)


@members.command()
def invite(
    email: Email, role: Annotated[str, typer.Option(help=_ROLES)] = "member", project: InProject = None
) -> None:
    """Print a link with which that person joins."""
    from keyvm.models.teams import Invitation

    with as_person() as client:
        body = {"email": email, "role": role.lower()}
        made = client.call(Invitation, "POST", f"{organization_path(client, project)}/invitations", body)
    tell(f"Pass this link on to {made.email}. It works once, until {when(made.expires_at)}.")
    print(made.url)


@members.command()
def accept(link: str) -> None:
    """Join an organization with your account."""
    from keyvm.client.people import token_of
    from keyvm.models.teams import Organization

    with as_person() as client:
        joined = client.call(Organization, "POST", "/v1/invitations/accept", {"token": token_of(link)})
    print(f"You are {joined.role} of {printable(joined.name)}")


def _name(credential: "ApiKey | SiteLogin") -> str:
    from keyvm.models.teams import ApiKey

    return (
        credential.name if isinstance(credential, ApiKey) else f"{credential.username} at {credential.site}"
    )


def _credentials(client: "PersonClient", member_path: str) -> list["ApiKey | SiteLogin"]:
    from keyvm.models.logins import MemberCredentials

    held = client.call(MemberCredentials, "GET", f"{member_path}/credentials")
    return [*held.api_keys, *held.logins]


@members.command("credentials")
def list_credentials(email: Email, project: InProject = None, as_json: Json = False) -> None:
    """List a member's keys and saved logins, which end when they leave."""
    from keyvm.models.teams import ApiKey

    with as_person(as_json) as client:
        found = _credentials(client, _member_path(client, project, email))
    rows = (("key" if isinstance(one, ApiKey) else "login", _name(one), one.id) for one in found)
    print_list(found, as_json, ("KIND", "NAME", "ID"), rows)


def _change_role(email: str, role: str | None, take_over: list[str], project: str | None) -> None:
    """Give the role or, with None, remove the member, and say what became of their credentials."""
    with as_person() as client:
        path = _member_path(client, project, email)
        held = _credentials(client, path)
        taken = [
            the_one(
                (one for one in held if given.strip().casefold() in (one.id, _name(one).casefold())),
                "key or login",
                f"members credentials {email}",
            ).id
            for given in take_over
        ]
        if role:
            client.request("PATCH", path, {"role": role, "take_over": taken}).close()
        else:
            client.request("DELETE", path, take_over=taken).close()
    print(f"{email} is now {role}" if role else f"Removed {email}")
    for one in held if role in (None, "billing") else ():
        print(printable(f"{'Now yours' if one.id in taken else 'Ended'}: {_name(one)}"))


@members.command("role")
def change_role(
    email: Email,
    role: Annotated[str, typer.Argument(help=_ROLES)],
    take_over: TakeOver = None,
    project: InProject = None,
) -> None:
    """Give a member another role. The role billing ends their keys and saved logins."""
    _change_role(email, role.lower(), take_over or [], project)


@members.command("rm")
def remove_member(email: Email, take_over: TakeOver = None, project: InProject = None) -> None:
    """Remove a member, and end their keys, MCP connectors and saved logins."""
    _change_role(email, None, take_over or [], project)
