"""`keyvm logins` and `keyvm agent-accounts`: credentials that a person lends to agents."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from keyvm.cli.commands.auth import read_secret
from keyvm.cli.output import Json, print_json, print_list, printable, when
from keyvm.cli.session import InProject, as_person, choose_project, the_one

if TYPE_CHECKING:
    from keyvm.client.people import PersonClient
    from keyvm.models.agent_accounts import AgentAccount
    from keyvm.models.logins import SiteLogin

logins = typer.Typer(no_args_is_help=True, help="Logins that agents sign in with, without being told them.")
accounts = typer.Typer(
    no_args_is_help=True, help="Named sets of credentials. Every command gets the active set."
)
Site = Annotated[str, typer.Argument(help="Such as https://example.com.")]
Whose = Annotated[str | None, typer.Argument(help="The username or id, if the site has several logins.")]
Label = Annotated[str, typer.Argument(help="The account's label or id.")]


def _logins(client: "PersonClient", project: str | None, site: str | None = None) -> list["SiteLogin"]:
    from keyvm.models.logins import SiteLogin

    return list(
        client.every(SiteLogin, "/v1/site-logins", project_id=choose_project(client, project).id, site=site)
    )


def _login(client: "PersonClient", project: str | None, site: str, username: str | None) -> "SiteLogin":
    fitting = (one for one in _logins(client, project, site) if username in (None, one.username, one.id))
    return the_one(fitting, "login", "logins ls --json")


@logins.command("ls")
def list_logins(project: InProject = None, as_json: Json = False) -> None:
    """List the logins that the project may use, without their values."""
    with as_person(as_json) as client:
        found = _logins(client, project)
    rows = []
    for one in found:
        held = {"password": one.has_password, "totp": one.has_totp, "passkey": one.passkey_count}
        has = " ".join(name for name in held if held[name])
        used = one.last_used_at and when(one.last_used_at)
        rows.append((one.site, one.username, has, one.scope, one.created_by.name, used or "-"))
    print_list(found, as_json, ("SITE", "USERNAME", "HAS", "SCOPE", "SAVED BY", "USED"), rows)


@logins.command("add")
def add_login(
    site: Site,
    username: str,
    totp: Annotated[bool, typer.Option("--totp", help="Also ask for an authenticator's key.")] = False,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Where else it may be filled in. May be repeated."),
    ] = None,
    everywhere: Annotated[
        bool, typer.Option("--everywhere", help="For every project of the organization.")
    ] = False,
    project: InProject = None,
) -> None:
    """Save a login. The password, and then the key, are asked for or read from standard input."""
    from keyvm.models.logins import SiteLogin

    body = {
        "site": site,
        "username": username,
        "related_origins": also or [],
        "scope": "agents" if everywhere else "project",
        "password": read_secret("Password", twice=True),
        "totp": {"secret": read_secret("The authenticator's key")} if totp else None,
    }
    with as_person() as client:
        saved = client.call(
            SiteLogin, "POST", "/v1/site-logins", body | {"project_id": choose_project(client, project).id}
        )
    print(printable(f"Saved {saved.username} at {saved.site}"))


@logins.command("rm")
def remove_login(site: Site, username: Whose = None, project: InProject = None) -> None:
    """Delete a login. A browser that has signed in with it stays signed in."""
    with as_person() as client:
        login = _login(client, project, site, username)
        client.request("DELETE", f"/v1/site-logins/{login.id}").close()
    print(printable(f"Deleted {login.username} at {login.site}"))


@logins.command()
def reveal(site: Site, username: Whose = None, project: InProject = None) -> None:
    """Print the values of a login that you saved, or that an agent made, as JSON."""
    from keyvm.models.logins import Revealed

    with as_person() as client:
        path = f"/v1/site-logins/{_login(client, project, site, username).id}/reveal"
        print_json(client.call(Revealed, "POST", path).model_dump(mode="json"))


def _accounts(client: "PersonClient", project: str | None) -> list["AgentAccount"]:
    from keyvm.models.agent_accounts import AgentAccounts

    return client.call(
        AgentAccounts, "GET", "/v1/agent-accounts", project_id=choose_project(client, project).id
    ).accounts


def _account(client: "PersonClient", project: str | None, label: str) -> "AgentAccount":
    fitting = (
        one
        for one in _accounts(client, project)
        if label.strip().casefold() in (one.id, one.label.casefold())
    )
    return the_one(fitting, "agent account", "agent-accounts ls --json")


@accounts.command("ls")
def list_accounts(project: InProject = None, as_json: Json = False) -> None:
    """List the organization's accounts, without their values."""
    with as_person(as_json) as client:
        found = _accounts(client, project)
    rows = (
        (one.label, one.provider, "active" if one.active else "-", " ".join(one.variable_names))
        for one in found
    )
    print_list(found, as_json, ("LABEL", "PROVIDER", "STATE", "VARIABLES"), rows)


@accounts.command("set")
def set_account(
    label: str,
    names: Annotated[list[str], typer.Argument(metavar="VARIABLE...", help="Such as OPENAI_API_KEY.")],
    provider: Annotated[str, typer.Option(help="Each provider has one active account.")] = "default",
    from_env: Annotated[
        bool, typer.Option("--from-env", help="Take the values from this environment.")
    ] = False,
    project: InProject = None,
) -> None:
    """Add an account, or replace its variables. Values are asked for, or are standard input's lines."""
    from keyvm.models.agent_accounts import AgentAccount

    if any("=" in name for name in names):
        raise typer.BadParameter("Give names alone. A value there would be kept in your shell's history.")
    variables = {name: os.environ.get(name, "") if from_env else read_secret(name) for name in names}
    if empty := [name for name, value in variables.items() if not value]:
        raise typer.BadParameter(f"There is no value for {', '.join(empty)}.")
    with as_person() as client:
        identity = label.strip().casefold(), provider
        if same := [
            one for one in _accounts(client, project) if (one.label.casefold(), one.provider) == identity
        ]:
            saved = client.call(
                AgentAccount, "PATCH", f"/v1/agent-accounts/{same[0].id}", {"variables": variables}
            )
        else:
            body = {"label": label, "provider": provider, "variables": variables}
            where = {"organization_id": choose_project(client, project).organization_id}
            saved = client.call(AgentAccount, "POST", "/v1/agent-accounts", body | where)
    print(printable(f"Stored {saved.label}{', which is active' if saved.active else ''}"))


@accounts.command()
def use(label: Label, project: InProject = None) -> None:
    """Make an account the active one. Running workspaces get it at their next command."""
    with as_person() as client:
        account = _account(client, project, label)
        client.request("POST", f"/v1/agent-accounts/{account.id}/activate").close()
    print(printable(f"{account.label} is active"))


@accounts.command("rm")
def remove_account(label: Label, project: InProject = None) -> None:
    """Delete an account."""
    with as_person() as client:
        account = _account(client, project, label)
        client.request("DELETE", f"/v1/agent-accounts/{account.id}").close()
    print(printable(f"Deleted {account.label}"))
